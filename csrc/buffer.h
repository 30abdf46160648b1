// Activations: one row a token, as floats or quantized for an integer matmul.
#pragma once
#include "basis.h"
#include "memory.h"

namespace TOKENMILL {

struct QuantizedGroup {
  int8_t values[kGroup];
  float scale;
  // Where a dot product starts, with weights that are stored plus 8, or plus kInt8Bias.
  int32_t int4_offset, int8_offset;
};

// What weights with offsets, or with two scales in a group, need besides. A row's follow its groups, so that
// other weights never load them.
struct GroupSums {
  float total;
  int32_t half_offsets[2];  // Where each half's dot product starts, with weights that are stored plus 32.
};

inline GroupSums sums_of(const QuantizedGroup& group) {
  int32_t halves[2] = {};
  for (int half = 0; half < 2; half++)
    for (int c = 0; c < kGroup / 2; c++) halves[half] += group.values[half * kGroup / 2 + c];
  return {group.scale * float(halves[0] + halves[1]), {-32 * halves[0], -32 * halves[1]}};
}

inline void quantize(const GroupValues& values, QuantizedGroup& to) {
  F32 largest{}, sum{};
  UNROLL for (F32 v : values) largest = max(largest, extent(v));
  float range = reduce_max(largest);
  float inverse = range > 1e-30f ? 127 / range : 0;
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    F32 rounded = round(values[i / kLanes] * inverse);
    store_bytes(to.values + i, to_int(rounded));
    sum += rounded;
  }
  float total = reduce_sum(sum);
  // A value that is not finite must reach the logits, where it is reported.
  bool finite = total == total;
  to.scale = finite ? range * (1.f / 127) : total;
  to.int4_offset = finite ? -8 * int32_t(total) : 0;
  // As the first of two 16-bit sums it cannot overflow either: each activation counts at most 8 times in it.
  if (kInt4Widens) to.int4_offset &= 0xffff;
  to.int8_offset = finite ? -kInt8Bias * int32_t(total) : 0;
}

struct Buffer {
  Buffer(int capacity, int width, bool quantized)
      : capacity(capacity),
        width(width),
        groups(ceil_div(width, kGroup)),
        quantized(quantized),
        row_bytes(groups * (quantized ? sizeof(QuantizedGroup) + sizeof(GroupSums) : kGroup * sizeof(float))),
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
    for (int group = first_group; group < first_group + count; group++, values += kGroup) {
      GroupValues scaled;
      UNROLL for (int i = 0; i < kGroup; i += kLanes) scaled[i / kLanes] =
          load(values + i) * load(&basis->scales[group * kGroup + i]);
      if (basis->rotated) rotate_group(scaled);
      QuantizedGroup* all = row<QuantizedGroup>(index);
      quantize(scaled, all[group]);
      if (basis->summed) reinterpret_cast<GroupSums*>(all + groups)[group] = sums_of(all[group]);
    }
  }

  const int capacity, width, groups;
  const bool quantized;
  const size_t row_bytes;
  const Memory memory;
  std::shared_ptr<const Basis> basis;  // If quantized: that of the matrix which will multiply it.
  int rows = 0;                        // In this step; set by the operation that writes the buffer.
};

}  // namespace TOKENMILL
