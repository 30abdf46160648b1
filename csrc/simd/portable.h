// Any processor: the compiler's own 128-bit vectors, with no intrinsics.
#pragma once

namespace TOKENMILL {

constexpr int kLanes = 4;
constexpr int kTileTokens = 2;
constexpr int kAttentionRows = 3, kAttentionVectors = 4;
constexpr int kInt8Bias = 0;
constexpr bool kInt4Widens = true;
constexpr int kNarrowBits = 4;
constexpr int kQuadPairs = 0;

#include "types.h"

inline F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
inline F32 max(F32 a, F32 b) { return a > b ? a : b; }
inline F32 min(F32 a, F32 b) { return a < b ? a : b; }
inline bool any_greater(F32 a, F32 b) {
  I32 greater = a > b;
  return greater[0] | greater[1] | greater[2] | greater[3];
}

template <class Fold>
inline float reduce(F32 v, Fold fold) {
  v = fold(v, F32{v[2], v[3], v[0], v[1]});
  return fold(v, F32{v[1], v[0], v[3], v[2]})[0];
}

// Finite values only, which is all that the packer and the cache store.
inline F32 load_half(const uint16_t* from) {
  I32 half = __builtin_convertvector(load<U16>(from), I32);
  F32 magnitude = F32((half & 0x7fff) << 13) * 0x1p112f;
  return F32(I32(magnitude) | (half & 0x8000) << 16);
}

inline void store_half(uint16_t* to, F32 v) {
  I32 bits = I32(v) & 0x7fffffff;
  // Adding 0.5 leaves a subnormal half, correctly rounded, in the low bits.
  I32 subnormal = I32(F32(bits) + 0.5f) - 0x3f000000;
  I32 normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  I32 half = (bits < (113 << 23) ? subnormal : normal) | (I32(v) >> 16 & 0x8000);
  store(to, __builtin_convertvector(half, U16));
}

inline F32 load_bytes(const int8_t* from) {
  return __builtin_convertvector(I32{from[0], from[1], from[2], from[3]}, F32);
}

inline void store_bytes(int8_t* to, I32 v) {
  for (int lane = 0; lane < kLanes; lane++) to[lane] = int8_t(v[lane]);
}

inline F32 extent(F32 v) { return abs(v); }
inline I32 load_quad(const int8_t* values, int index) { return load<int32_t>(values + 4 * index) - I32{}; }

using I16 = int16_t __attribute__((vector_size(16)));

inline I16 pair_products(I32 weights, I32 quad) {
  I16 w = I16(weights), x = I16(quad);
  return (w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8);
}
inline I32 widen(I32 pairs) { return (pairs << 16 >> 16) + (pairs >> 16); }
inline I32 dot_int8(I32 sum, I32 weights, I32 quad) { return sum + widen(I32(pair_products(weights, quad))); }
inline I32 dot_int4(I32 sum, I32 nibbles, I32 quad) { return I32(I16(sum) + pair_products(nibbles, quad)); }

inline I32 look_up(const uint8_t* table, I32 nibbles) {
  uint8_t bytes[sizeof nibbles];
  store(bytes, nibbles);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<I32>(bytes);
}

#include "gather.h"

}  // namespace TOKENMILL
