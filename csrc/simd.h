// The vector layer that every kernel is written over. The header for an instruction set gives:
//   kLanes                              32-bit lanes in a vector
//   kTileTokens                         tokens in a matmul tile, which is two vectors of rows wide
//   kAttentionRows, kAttentionVectors   the attention tile
//   kQuadPairs                          how many of a group's dot products `paired.h` trades for additions
//   extent(activations)                 the magnitudes that quantization must bring within 127
//   load_quad(values, index)            four activations, as the dot products take them
//   dot_int8(sum, weights, quad)        adds each lane's 4 byte products; weights are stored plus kInt8Bias
//   dot_int4(sum, codes, quad)          the same for unsigned codes of up to kNarrowBits; if kInt4Widens, a lane
//                                       holds two 16-bit sums until widen(), which 32 columns cannot overflow
//   look_up(table, nibbles)             replaces each byte by one of 16
//   look_up_pairs<N>(table, vectors)    replaces each half of a lane by one of N; higher bits of an index are ignored
//   fma, max, min, any_greater, reduce, load_half, store_half, load_bytes, store_bytes
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <stdexcept>

#include TOKENMILL_SIMD

#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define ROLLED _Pragma("GCC unroll 1")

namespace TOKENMILL {

constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kMaxHalf = 65504.f;
constexpr float kLog2E = 1.44269504f;

inline void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(fault);
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int multiple) { return ceil_div(a, multiple) * multiple; }

inline F32 splat(float x) { return x - F32{}; }
inline I32 splat(int32_t x) { return x - I32{}; }
inline F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }
inline I32 to_int(F32 v) { return __builtin_convertvector(v, I32); }
inline F32 clamp(F32 v, float low, float high) { return min(max(v, splat(low)), splat(high)); }

inline float reduce_sum(F32 v) {
  return reduce(v, [](F32 a, F32 b) { return a + b; });
}
inline float reduce_max(F32 v) {
  return reduce(v, [](F32 a, F32 b) { return max(a, b); });
}

// Adding 1.5 x 2^23 pushes the fraction out of the mantissa. Holds below 2^22.
constexpr float kRounder = 0x1.8p23f;
inline F32 round(F32 v) { return v + kRounder - kRounder; }

// 2^x within 2e-7, for x below 127. Exactly 1 at 0, and exactly 0 below -100, so masked scores vanish and no
// product with the result is subnormal, which would be slow.
inline F32 exp2(F32 x) {
  F32 shifted = x + kRounder, f = x - (shifted - kRounder), p = splat(1.3264727e-3f);
  for (float coefficient : {9.6715129e-3f, 5.5507337e-2f, 2.4022242e-1f, 6.9314698e-1f, 1.f})
    p = fma(p, f, splat(coefficient));
  return x < -100.f ? F32{} : F32(U32(p) + (U32(shifted) << 23));
}

// Calls body.template operator()<N>() with N equal to `count`, which lies in 1..Max.
template <int Max, class Body>
inline void with_constant(int count, Body&& body) {
  if (count == Max) return body.template operator()<Max>();
  if constexpr (Max > 1) with_constant<Max - 1>(count, body);
}

}  // namespace TOKENMILL
