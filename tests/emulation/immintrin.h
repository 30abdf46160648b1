// Stands in for the compiler's header, so that the x86 kernels build and run on any processor.
// SIMDe does the work; the intrinsics below are those that its older releases lack, as Intel defines them.
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
// Unrolled, every format's tiles would take many minutes to compile.
#define UNROLL
#include <simde/x86/avx2.h>
#include <simde/x86/avx512.h>
#include <simde/x86/fma.h>

#include <cstdint>
#include <cstring>

namespace emulated {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

template <class To, int Lanes, class FromLane, class ToLane, class From>
To convert(From from) {
  FromLane in[Lanes];
  ToLane out[Lanes];
  To to;
  static_assert(sizeof in == sizeof from && sizeof out == sizeof to);
  std::memcpy(in, &from, sizeof in);
  for (int lane = 0; lane < Lanes; lane++) out[lane] = ToLane(in[lane]);
  std::memcpy(&to, out, sizeof to);
  return to;
}

inline __m512 shuffle_ps(__m512 a, __m512 b, int order) {
  __m512 out;
  for (int lane = 0; lane < 16; lane++) out[lane] = (lane % 4 < 2 ? a : b)[lane / 4 * 4 + (order >> lane % 4 * 2 & 3)];
  return out;
}

}  // namespace emulated

#undef _mm256_cvtph_ps
#undef _mm256_cvtps_ph
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_shuffle_ps
#undef _mm512_shuffle_f32x4
#define _mm256_cvtph_ps(v) emulated::convert<__m256, 8, emulated::Half, float>(v)
#define _mm256_cvtps_ph(v, nearest) emulated::convert<__m128i, 8, float, emulated::Half>(v)
#define _mm512_cvtph_ps(v) emulated::convert<__m512, 16, emulated::Half, float>(v)
#define _mm512_cvtps_ph(v, nearest) emulated::convert<__m256i, 16, float, emulated::Half>(v)
#define _mm512_cvtepi8_epi32(v) emulated::convert<__m512i, 16, int8_t, int32_t>(v)
#define _mm512_cvtepi32_epi8(v) emulated::convert<__m128i, 16, int32_t, int8_t>(v)
#define _mm512_shuffle_ps emulated::shuffle_ps
#define _mm512_shuffle_f32x4(a, b, order) __m512(_mm512_shuffle_i32x4(__m512i(a), __m512i(b), order))
