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
  // Where a sum of `paired.h` starts, if levels are the codes less 8, and if they are the codes themselves.
  float paired_starts[kQuadPairs ? 2 : 0];
};

// `rounded` has the group's levels, and `total` their sum. All sums are whole numbers that a float holds exactly.
inline void fill_sums(const GroupValues& rounded, float total, float scale, bool paired, GroupSums& to) {
  constexpr int kHalf = kGroup / 2 / kLanes;
  F32 left{};
  UNROLL for (int i = 0; i < kHalf; i++) left += rounded[i];
  int32_t first = int32_t(reduce_sum(left));
  to.total = scale * total;
  to.half_offsets[0] = -32 * first;
  to.half_offsets[1] = -32 * (int32_t(total) - first);
  if (!kQuadPairs || !paired) return;

  F32 surplus{};
  UNROLL for (int i = 0; i < kHalf; i++) {
    I32 is_paired;
    UNROLL for (int lane = 0; lane < kLanes; lane++) is_paired[lane] = i * kLanes + lane < 4 * kQuadPairs;
    F32 a = rounded[i], b = rounded[kHalf + i];
    surplus += is_paired ? a * (b + 128.f) : (a + b) * 8.f;
  }
  float start = kRounder - reduce_sum(surplus);
  float starts[] = {start, start + 8 * total};
  std::memcpy(to.paired_starts, starts, sizeof to.paired_starts);
}

inline void quantize(const GroupValues& values, const Basis& basis, QuantizedGroup& to, GroupSums& sums) {
  F32 largest{}, sum{};
  UNROLL for (F32 v : values) largest = max(largest, extent(v));
  float range = reduce_max(largest);
  float inverse = range > 1e-30f ? basis.input_levels() / range : 0;
  GroupValues rounded;
  UNROLL for (int i = 0; i < kGroup / kLanes; i++) {
    rounded[i] = round(values[i] * inverse);
    store_bytes(to.values + i * kLanes, to_int(rounded[i]));
    sum += rounded[i];
  }
  float total = reduce_sum(sum);
  // A value that is not finite must reach the logits, where it is reported.
  if (total != total) [[unlikely]] {
    to.scale = total;
    to.int4_offset = to.int8_offset = 0;
    sums = {};
    sums.total = total;
    return;
  }
  float scale = range * (basis.paired ? 1.f / kPairedLevels : 1.f / 127);
  to.scale = scale;
  to.int4_offset = -8 * int32_t(total);
  // As the first of two 16-bit sums it cannot overflow either: each activation counts at most 8 times in it.
  if (kInt4Widens) to.int4_offset &= 0xffff;
  to.int8_offset = -kInt8Bias * int32_t(total);
  if (basis.summed || basis.paired) fill_sums(rounded, total, scale, basis.paired, sums);
}

// An odd number of cache lines, or a tile's rows could all fall in the same sets of the cache.
inline size_t quantized_row_bytes(int groups) {
  return size_t(ceil_div(groups * int(sizeof(QuantizedGroup) + sizeof(GroupSums)), kCacheLine) | 1) * kCacheLine;
}

struct Buffer {
  Buffer(int capacity, int width, bool quantized)
      : capacity(capacity),
        width(width),
        groups(ceil_div(width, kGroup)),
        quantized(quantized),
        row_bytes(quantized ? quantized_row_bytes(groups) : groups * kGroup * sizeof(float)),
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
      quantize(scaled, *basis, all[group], reinterpret_cast<GroupSums*>(all + groups)[group]);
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
