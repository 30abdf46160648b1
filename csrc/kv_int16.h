// The KV cache of builds that attend in 16-bit integers. Each token's key and value are integers times a scale.
// Keys are [pair of dimensions][token][2] and values are [pair of tokens][dimension][2], as dot_int16 takes them.
//
// A 16-bit tile is no larger than one of halves, since its scales take no bytes of their own. Each is an 8-bit code,
// and the two codes are the lowest bits of a key's first 16 elements, which are rounded to have them.
#pragma once
#include <bit>
#include <cmath>

#include "kv_cache.h"
#include "simd/int16.h"

namespace TOKENMILL {

constexpr float kMaxInt16 = 32760;  // With room for rounding.
// A query and a key no longer than this have a product within 2^31, by the Cauchy-Schwarz inequality.
constexpr float kMaxInt16Length = 46000;

// A code is a float's 6 lowest bits of exponent and 2 highest of mantissa, counted from 2^-40. That covers every
// vector of halves. Any bytes give a finite scale, so what a block held before cannot poison a masked weight.
constexpr int kScaleCodeBits = 8, kScaleCodeShift = 21;
constexpr float kLeastScale = 0x1p-40f;
constexpr int32_t kLeastScaleBits = std::bit_cast<int32_t>(kLeastScale);

inline int code_of_scale_above(float least) {
  return ceil_div(std::bit_cast<int32_t>(std::max(least, kLeastScale)) - kLeastScaleBits, 1 << kScaleCodeShift);
}
inline F32 scales_of_codes(I32 codes) { return F32((codes << kScaleCodeShift) + kLeastScaleBits); }

inline float largest_magnitude(const float* from, int size) {
  F32 largest{};
  for (int i = 0; i < size; i += kLanes) largest = max(largest, abs(load(from + i)));
  return reduce_max(largest);
}

// The least scale for a query or a key. It is NaN if an element is not finite.
inline float scale_for_scores(const float* from, int size) {
  float largest = std::max(largest_magnitude(from, size), kLeastScale);
  float inverse = 1 / largest;
  F32 squares{};
  for (int i = 0; i < size; i += kLanes) {
    F32 relative = load(from + i) * inverse;
    squares = fma(relative, relative, squares);
  }
  float length = std::sqrt(reduce_sum(squares));
  if (!std::isfinite(length)) return std::numeric_limits<float>::quiet_NaN();
  return largest * std::max(length * (1 / kMaxInt16Length), 1 / kMaxInt16);
}

// Returns the scale.
inline float quantize_query(const float* from, int size, int16_t* to) {
  float scale = scale_for_scores(from, size);
  for (int i = 0; i < size; i += kLanes) store_int16(to + i, load(from + i), 1 / scale);
  return scale;
}

template <class Element>
void store_in_pairs(KvCache::Page page, int slot, const Element* key, const Element* value, int size) {
  Element* keys = reinterpret_cast<Element*>(page.keys) + 2 * slot;
  for (int d = 0; d < size; d += 2) std::memcpy(keys + d * kBlockSize, key + d, 2 * sizeof(Element));
  Element* values = reinterpret_cast<Element*>(page.values) + slot / 2 * 2 * size + slot % 2;
  for (int d = 0; d < size; d++) values[2 * d] = value[d];
}

// The key and the value must be within the range of halves.
inline void quantize_token(const float* key, const float* value, int size, int16_t* to_key, int16_t* to_value) {
  int key_code = code_of_scale_above(scale_for_scores(key, size));
  int value_code = code_of_scale_above(largest_magnitude(value, size) * (1 / kMaxInt16));
  float key_factor = 1 / scales_of_codes(splat(key_code))[0];
  float value_factor = 1 / scales_of_codes(splat(value_code))[0];
  for (int i = 0; i < size; i += kLanes) {
    store_int16(to_key + i, load(key + i), key_factor);
    store_int16(to_value + i, load(value + i), value_factor);
  }
  for (int d = 0; d < 2 * kScaleCodeBits; d++) {
    int bit = (d % 2 ? value_code : key_code) >> d / 2 & 1;
    float half = (key[d] * key_factor - float(bit)) * 0.5f;
    to_key[d] = int16_t(2 * int(half + kRounder - kRounder) + bit);
  }
}

// The scales of a 16-bit page's keys and values.
inline void load_coded_scales(KvCache::Page page, float* key_scales, float* value_scales) {
  for (int slot = 0; slot < kBlockSize; slot += kLanes) {
    I32 codes{};
    UNROLL for (int bit = 0; bit < kScaleCodeBits; bit++) {
      codes |= (load<I32>(page.keys + (bit * kBlockSize + slot) * sizeof(int32_t)) & 0x10001) << bit;
    }
    store(key_scales + slot, scales_of_codes(codes & 0xffff));
    store(value_scales + slot, scales_of_codes(codes >> 16));
  }
}

// Those of an 8-bit page. Slots that are not yet written may hold any bytes, and must not give a NaN.
inline void load_float_scales(KvCache::Page page, int head_size, float* key_scales, float* value_scales) {
  for (int slot = 0; slot < kBlockSize; slot += kLanes) {
    store(key_scales + slot, clamp(load(scales_of(page.keys, head_size) + slot), kLeastScale, kMaxHalf));
    store(value_scales + slot, clamp(load(scales_of(page.values, head_size) + slot), kLeastScale, kMaxHalf));
  }
}

}  // namespace TOKENMILL
