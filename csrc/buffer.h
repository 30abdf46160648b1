// Activations: one row a token, as floats or quantized for an integer matmul.
#pragma once
#include "memory.h"
#include "simd.h"

namespace TOKENMILL {

// Columns that share a scale. A scale for a whole row would be ruined by outliers.
constexpr int kGroup = 32;

struct QuantizedGroup {
  int8_t values[kGroup];
  float scale;
  // What to add to a dot product with weights that are stored plus 8, or plus kInt8Bias.
  int32_t int4_offset, int8_offset;
};

inline void quantize(const float* from, QuantizedGroup& to) {
  F32 largest{}, sum{};
  UNROLL for (int i = 0; i < kGroup; i += kLanes) largest = max(largest, extent(load(from + i)));
  float range = reduce_max(largest);
  float inverse = range > 1e-30f ? 127 / range : 0;
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    F32 rounded = round(load(from + i) * inverse);
    store_bytes(to.values + i, to_int(rounded));
    sum += rounded;
  }
  float total = reduce_sum(sum);
  // A value that is not finite must reach the logits, where it is reported.
  bool finite = total == total;
  to.scale = finite ? range * (1.f / 127) : total;
  to.int4_offset = finite ? -8 * int32_t(total) : 0;
  to.int8_offset = finite ? -kInt8Bias * int32_t(total) : 0;
}

struct Buffer {
  Buffer(int capacity, int width, bool quantized)
      : capacity(capacity),
        width(width),
        groups(ceil_div(width, kGroup)),
        quantized(quantized),
        row_bytes(groups * (quantized ? sizeof(QuantizedGroup) : kGroup * sizeof(float))),
        memory(allocate(capacity * row_bytes)) {}

  template <class Element = float>
  Element* row(int index) const {
    return reinterpret_cast<Element*>(memory.get() + index * row_bytes);
  }

  // Stores `count` whole groups in whichever form this buffer holds.
  void put(int index, int first_group, int count, const float* values) {
    if (!quantized) {
      std::memcpy(row(index) + first_group * kGroup, values, count * kGroup * sizeof(float));
      return;
    }
    for (int g = 0; g < count; g++) quantize(values + g * kGroup, row<QuantizedGroup>(index)[first_group + g]);
  }

  const int capacity, width, groups;
  const bool quantized;
  const size_t row_bytes;
  const Memory memory;
  int rows = 0;  // In this step; set by the operation that writes the buffer.
};

}  // namespace TOKENMILL
