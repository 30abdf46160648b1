// AArch64 with the dot-product extension.
#pragma once
#include <arm_neon.h>

namespace TOKENMILL {

constexpr int kLanes = 4;
// Thirty-two registers: 20 sums and 5 tokens' activations in a matmul tile, 24 sums in an attention tile.
constexpr int kTileTokens = 5;
constexpr int kAttentionRows = 6, kAttentionVectors = 4;
constexpr int kInt8Bias = 0;
constexpr bool kInt4Widens = false;
constexpr int kNarrowBits = 7;
constexpr int kQuadPairs = 0;

#include "types.h"

inline F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
// These pass over a NaN, so that none reaches the cache as the half that would poison masked weights.
inline F32 max(F32 a, F32 b) { return vmaxnmq_f32(a, b); }
inline F32 min(F32 a, F32 b) { return vminnmq_f32(a, b); }
inline bool any_greater(F32 a, F32 b) { return vmaxvq_u32(vcgtq_f32(a, b)); }

template <class Fold>
inline float reduce(F32 v, Fold fold) {
  v = fold(v, vextq_f32(v, v, 2));
  return fold(v, vrev64q_f32(v))[0];
}

inline F32 load_half(const uint16_t* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
inline void store_half(uint16_t* to, F32 v) { store(to, vcvt_f16_f32(v)); }

inline F32 load_bytes(const int8_t* from) {
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from)))))));
}

inline void store_bytes(int8_t* to, I32 v) {
  int16x4_t words = vmovn_s32(v);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(words, words))), 0));
}

inline F32 extent(F32 v) { return abs(v); }

// The dot product picks its quad from a register, so one load serves four of them.
struct Quad {
  int8x16_t four;
  int lane;
};

inline Quad load_quad(const int8_t* values, int index) { return {vld1q_s8(values + index / 4 * 16), index % 4}; }

inline I32 widen(I32 sum) { return sum; }

// The lane is a constant once the caller's loop is unrolled.
[[gnu::always_inline]] inline I32 dot_int8(I32 sum, I32 weights, Quad quad) {
  int8x16_t bytes = vreinterpretq_s8_s32(weights);
  if (quad.lane == 0) return vdotq_laneq_s32(sum, bytes, quad.four, 0);
  if (quad.lane == 1) return vdotq_laneq_s32(sum, bytes, quad.four, 1);
  if (quad.lane == 2) return vdotq_laneq_s32(sum, bytes, quad.four, 2);
  return vdotq_laneq_s32(sum, bytes, quad.four, 3);
}

[[gnu::always_inline]] inline I32 dot_int4(I32 sum, I32 nibbles, Quad quad) { return dot_int8(sum, nibbles, quad); }

inline I32 look_up(const uint8_t* table, I32 nibbles) {
  return vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_s32(nibbles)));
}

#include "gather.h"

}  // namespace TOKENMILL
