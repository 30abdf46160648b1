// The product of 16-bit integers, which x86 does at twice the rate of float32's.
#pragma once
#include "../simd.h"

namespace TOKENMILL {

// 128-bit instruction sets gain nothing from it: NEON multiplies as many floats in one instruction.
constexpr bool kFastInt16 = kLanes >= 8;

// Adds each lane's two products of signed 16-bit integers. The sum wraps.
template <class Vector>
inline Vector dot_int16(Vector sum, Vector a, Vector b) {
#ifdef __AVX512VNNI__
  if constexpr (sizeof sum == 64) return Vector(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#endif
#ifdef __AVX2__
  if constexpr (sizeof sum == 32) {
    // With an intrinsic, GCC copies every sum to another register and back.
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(__m256i(a), __m256i(b))));
    return sum;
  }
#endif
  auto low = [](I32 pairs) { return I32(U32(pairs) << 16) >> 16; };
  return Vector(U32(sum) + U32(low(a) * low(b)) + U32((a >> 16) * (b >> 16)));
}

// A vector of pairs, as dot_int16 takes them.
inline I32 load_pairs(const int16_t* from) { return load<I32>(from); }

template <class Vector = I32>
inline Vector load_pairs(const int8_t* from) {
#ifdef __AVX512VNNI__
  if constexpr (sizeof(Vector) == 64) return Vector(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#endif
#ifdef __AVX2__
  if constexpr (sizeof(Vector) == 32) return Vector(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#endif
  int16_t pairs[2 * kLanes];
  for (int i = 0; i < 2 * kLanes; i++) pairs[i] = from[i];
  return load<Vector>(pairs);
}

// Stores the integers nearest to v x factor, which must fit. The rounder leaves them in the mantissa's low bits.
inline void store_int16(int16_t* to, F32 v, float factor) {
  store(to, __builtin_convertvector(U32(fma(v, splat(factor), splat(kRounder))), U16));
}

}  // namespace TOKENMILL
