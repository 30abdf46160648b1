// x86-64 with AVX2, FMA and F16C.
#pragma once
#include <immintrin.h>

namespace TOKENMILL {

constexpr int kLanes = 8;
// Sixteen registers: 8 sums in a matmul tile and 12 in an attention tile leave room for the operands.
constexpr int kTileTokens = 4;
constexpr int kAttentionRows = 6, kAttentionVectors = 2;
constexpr int kInt8Bias = 128;  // The multiply takes unsigned weights.
constexpr bool kInt4Widens = true;
constexpr int kNarrowBits = 5;  // Thanks to `extent`: 8 pairs x 31 x 128 fit.
constexpr int kQuadPairs = 0;

#include "types.h"

inline F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
inline F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
inline F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
inline bool any_greater(F32 a, F32 b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)); }

template <class Fold>
inline float reduce(F32 v, Fold fold) {
  v = fold(v, _mm256_permute2f128_ps(v, v, 1));
  v = fold(v, _mm256_permute_ps(v, 0x4e));
  return fold(v, _mm256_permute_ps(v, 0xb1))[0];
}

inline F32 load_half(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
inline void store_half(uint16_t* to, F32 v) { store(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

inline F32 load_bytes(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

inline void store_bytes(int8_t* to, I32 v) {
  __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
}

// The multiply adds neighbouring products in 16 bits, and would saturate. It cannot if the neighbours' sum is
// in range too: 255 x 128 fits. That costs a fraction of a bit, and saves moving signs for every product.
inline F32 extent(F32 v) { return max(abs(v), abs(v + F32(_mm256_permute_ps(v, 0xb1)))); }
inline I32 load_quad(const int8_t* values, int index) { return load<int32_t>(values + 4 * index) - I32{}; }

// Stops the compiler from regrouping a chain of integer sums into a tree that spills.
inline I32 pinned(I32 v) {
#ifdef __AVX2__  // Not under emulation.
  asm("" : "+x"(v));
#endif
  return v;
}

inline I32 widen(I32 pairs) { return I32(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1))); }

inline I32 dot_int8(I32 sum, I32 weights, I32 quad) {
  return pinned(sum + widen(I32(_mm256_maddubs_epi16(__m256i(weights), __m256i(quad)))));
}

inline I32 dot_int4(I32 sum, I32 nibbles, I32 quad) {
  return pinned(I32(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(nibbles), __m256i(quad)))));
}

inline I32 look_up(const uint8_t* table, I32 nibbles) {
  return I32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(nibbles)));
}

#include "gather.h"

}  // namespace TOKENMILL
