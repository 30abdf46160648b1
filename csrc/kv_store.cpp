// Rotates queries and keys, and writes keys and values into the cache.
#include "attention.h"
#include "kv_int16.h"

namespace TOKENMILL {
namespace {

void rotate(float* head, const float* angles, int half) {
  for (int i = 0; i < half; i++) {
    float a = head[i], b = head[half + i], cosine = angles[i], sine = angles[half + i];
    head[i] = a * cosine - b * sine;
    head[half + i] = b * cosine + a * sine;
  }
}

// Keys have a few huge channels, which would set the scale for all the rest. Queries undergo the same
// orthogonal transform, so scores stay as they were.
void spread_outliers(float* head, int size) {
  constexpr float kInverseRoot = 0.17677669f;
  static_assert(kGroup == 32);
  for (float* end = head + size / kGroup * kGroup; head < end; head += kGroup) {
    GroupValues group;
    std::memcpy(group, head, sizeof group);
    rotate_group(group);
    UNROLL for (int i = 0; i < kGroup; i += kLanes) store(head + i, group[i / kLanes] * kInverseRoot);
  }
}

// An infinity in the cache would turn a masked zero weight into NaN.
F32 saturated(const float* from) { return clamp(load(from), -kMaxHalf, kMaxHalf); }

void encode(const float* from, uint16_t* to, int size, std::byte*, int) {
  for (int i = 0; i < size; i += kLanes) store_half(to + i, saturated(from + i));
}

void encode(const float* from, int8_t* to, int size, std::byte* tile, int slot) {
  F32 largest{};
  for (int i = 0; i < size; i += kLanes) largest = max(largest, abs(saturated(from + i)));
  float range = reduce_max(largest);
  bool visible = range > 1e-6f;
  for (int i = 0; i < size; i += kLanes)
    store_bytes(to + i, to_int(round(saturated(from + i) * (visible ? 127 / range : 0))));
  scales_of(tile, size)[slot] = visible ? range * (1.f / 127) : 0;
}

template <class Element>
void store_token(KvCache::Page page, int slot, const float* key, const float* value, int size) {
  Element encoded[kMaxHeadSize], *keys = reinterpret_cast<Element*>(page.keys);
  encode(key, encoded, size, page.keys, slot);
  for (int d = 0; d < size; d++) keys[d * kBlockSize + slot] = encoded[d];
  encode(value, reinterpret_cast<Element*>(page.values) + slot * size, size, page.values, slot);
}

void store_token_as_int8_pairs(KvCache::Page page, int slot, const float* key, const float* value, int size) {
  int8_t encoded_key[kMaxHeadSize], encoded_value[kMaxHeadSize];
  encode(key, encoded_key, size, page.keys, slot);
  encode(value, encoded_value, size, page.values, slot);
  store_in_pairs(page, slot, encoded_key, encoded_value, size);
}

// Rounds to halves first, so that every instruction set and the reference stand for the same numbers.
void store_token_as_int16_pairs(KvCache::Page page, int slot, const float* key, const float* value, int size) {
  auto as_half = [](const float* from) {
    uint16_t halves[kLanes];
    store_half(halves, saturated(from));
    return load_half(halves);
  };
  alignas(kCacheLine) float rounded_key[kMaxHeadSize], rounded_value[kMaxHeadSize];
  for (int i = 0; i < size; i += kLanes) {
    store(rounded_key + i, as_half(key + i));
    store(rounded_value + i, as_half(value + i));
  }
  int16_t encoded_key[kMaxHeadSize], encoded_value[kMaxHeadSize];
  quantize_token(rounded_key, rounded_value, size, encoded_key, encoded_value);
  store_in_pairs(page, slot, encoded_key, encoded_value, size);
}

}  // namespace

void rope_and_store(Pool& pool, const Step& step, const KvCache& cache, const AttentionLayer& layer,
                    const Buffer& angles, Buffer& qkv) {
  int size = layer.head_size;
  int stored_heads = layer.stores_kv ? layer.kv_heads : 0;
  auto put = cache.quantized ? store_token<int8_t> : store_token<uint16_t>;
  if (kFastInt16) put = cache.quantized ? store_token_as_int8_pairs : store_token_as_int16_pairs;
  for_each_row(pool, qkv.rows, [&](int row, int) {
    auto prepare = [&](float* head, const std::optional<Norm>& norm) {
      if (norm) norm->apply(head, head);
      rotate(head, angles.row(row), angles.width / 2);
      if (cache.quantized) spread_outliers(head, size);
    };
    float *queries = qkv.row(row), *keys = queries + layer.query_heads * size;
    const float* values = layer.k_equals_v ? keys : keys + stored_heads * size;
    for (float* head = queries; head < keys; head += size) prepare(head, layer.query_norm);
    const Row& own = step.rows[row];
    int block = step.chunks[own.chunk].block(layer.table, own.position);
    for (int head = 0; head < stored_heads; head++) {
      alignas(kCacheLine) float value[kMaxHeadSize];
      std::copy_n(values + head * size, size, value);
      if (layer.value_norm) layer.value_norm->apply(value, value);
      prepare(keys + head * size, layer.key_norm);
      put(cache.page(block, layer.places[head]), own.position % kBlockSize, keys + head * size, value, size);
    }
  });
}

}  // namespace TOKENMILL
