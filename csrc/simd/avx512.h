// x86-64 with AVX-512 F, BW, DQ, VL and VNNI.
#pragma once
// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace TOKENMILL {

constexpr int kLanes = 16;
// Thirty-two registers: 24 sums in either tile leave room for the operands.
constexpr int kTileTokens = 6;
constexpr int kAttentionRows = 6, kAttentionVectors = 4;
constexpr int kInt8Bias = 128;  // The dot product takes unsigned weights.
constexpr bool kInt4Widens = false;
constexpr int kNarrowBits = 7;
constexpr int kQuadPairs = 3;  // A fourth pair would make the additions the limit.

#include "types.h"

inline F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
inline F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
inline F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
inline bool any_greater(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

template <class Fold>
inline float reduce(F32 v, Fold fold) {
  v = fold(v, _mm512_shuffle_f32x4(v, v, 0x4e));
  v = fold(v, _mm512_shuffle_f32x4(v, v, 0xb1));
  v = fold(v, _mm512_shuffle_ps(v, v, 0x4e));
  return fold(v, _mm512_shuffle_ps(v, v, 0xb1))[0];
}

inline F32 load_half(const uint16_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
inline void store_half(uint16_t* to, F32 v) { store(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
inline F32 load_bytes(const int8_t* from) {
  return __builtin_convertvector(I32(_mm512_cvtepi8_epi32(load<__m128i>(from))), F32);
}
inline void store_bytes(int8_t* to, I32 v) { store(to, _mm512_cvtepi32_epi8(__m512i(v))); }

inline F32 extent(F32 v) { return abs(v); }
inline I32 load_quad(const int8_t* values, int index) { return load<int32_t>(values + 4 * index) - I32{}; }

inline I32 widen(I32 sum) { return sum; }
inline I32 dot_int8(I32 sum, I32 weights, I32 quad) {
#ifdef __AVX512F__  // Not under emulation.
  // With the intrinsic, GCC copies sums from one register to another.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(quad));
  return sum;
#else
  return I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(quad)));
#endif
}
inline I32 dot_int4(I32 sum, I32 nibbles, I32 quad) { return dot_int8(sum, nibbles, quad); }

inline I32 look_up(const uint8_t* table, I32 nibbles) {
  return I32(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(nibbles)));
}

// A permute reaches 64 entries, and each further bit of the index chooses between two results. That is several
// times faster than a gather.
template <int kEntries, int kCount>
[[gnu::always_inline]] inline void look_up_pairs(const uint16_t* table, U32 (&pairs)[kCount]) {
  if constexpr (kEntries == 64) {
    __m512i first = load<__m512i>(table), second = load<__m512i>(table + 32);
#ifdef __AVX512F__  // Not under emulation.
    // Or the compiler would load them again for each permute.
    asm("" : "+v"(first), "+v"(second));
#endif
    for (U32& each : pairs) each = U32(_mm512_permutex2var_epi16(first, __m512i(each), second));
  } else {
    constexpr int kHalf = kEntries / 2;
    U32 lower[kCount], upper[kCount];
    for (int at = 0; at < kCount; at++) lower[at] = upper[at] = pairs[at];
    look_up_pairs<kHalf>(table, lower);
    look_up_pairs<kHalf>(table + kHalf, upper);
    for (int at = 0; at < kCount; at++) {
      auto is_upper = _mm512_test_epi16_mask(__m512i(pairs[at]), _mm512_set1_epi16(kHalf));
      pairs[at] = U32(_mm512_mask_blend_epi16(is_upper, __m512i(lower[at]), __m512i(upper[at])));
    }
  }
}

}  // namespace TOKENMILL
