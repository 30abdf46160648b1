// A change of basis that a matrix's columns and its inputs both undergo. The product stays the same, but
// quantizing loses less of it.
#pragma once
#include <vector>

#include "simd.h"

namespace TOKENMILL {

// Columns that share a scale. A scale for a whole row would be ruined by outliers.
constexpr int kGroup = 32;

// Leaves room in a byte to add a four-bit level.
constexpr int kPairedLevels = 120;

using GroupValues = F32[kGroup / kLanes];

// The Walsh-Hadamard transform across N vectors, lane by lane.
template <int N>
inline void rotate_vectors(F32 (&v)[N]) {
  UNROLL for (int span = 1; span < N; span *= 2) {
    UNROLL for (int i = 0; i < N; i++) {
      if (i & span) continue;
      F32 a = v[i], b = v[i + span];
      v[i] = a + b, v[i + span] = a - b;
    }
  }
}

// The same transform of one group. Done twice, it multiplies by kGroup.
inline void rotate_group(GroupValues& values) {
  UNROLL for (int span = 1; span < kLanes; span *= 2) {
    UNROLL for (F32& v : values) {
      F32 partner, sign;
      UNROLL for (int lane = 0; lane < kLanes; lane++) partner[lane] = v[lane ^ span],
                                                       sign[lane] = lane & span ? -1 : 1;
      v = fma(v, sign, partner);
    }
  }
  rotate_vectors(values);
}

// The checkpoint's weights are the stored ones, rotated if `rotated`, times `scales`. So an input is
// multiplied by `scales` and then rotated.
struct Basis {
  std::vector<float> scales;  // For each column, in whole groups.
  bool rotated = false;
  bool summed = false;  // Whether inputs need their GroupSums.
  bool paired = false;  // Whether inputs are fit for `paired.h`.

  // The largest magnitude of a quantized input.
  int input_levels() const { return paired ? kPairedLevels : 127; }
};

}  // namespace TOKENMILL
