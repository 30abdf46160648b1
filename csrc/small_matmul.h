// Float products of plain arrays, for calibration. Each output is summed in one order, on one thread.
#pragma once
#include <vector>

#include "simd.h"

namespace TOKENMILL {

// Element (row, column) lies at `data[row * row_step + column * column_step]`.
struct Strided {
  const float* data;
  int row_step, column_step;
};

// out[rows][width] += a[rows][depth] x b[depth][width]. Rows come in eights, and the width in pairs of vectors.
inline void add_product(Strided a, const float* b, float* out, int rows, int depth, int width) {
  constexpr int kRows = kLanes == 16 ? 8 : 4;
  for (int column = 0; column < width; column += 2 * kLanes)
    for (int row = 0; row < rows; row += kRows) {
      float* to = out + size_t(row) * width + column;
      F32 sums[kRows][2];
      UNROLL for (int r = 0; r < kRows; r++) {
        UNROLL for (int h = 0; h < 2; h++) sums[r][h] = load(to + r * width + h * kLanes);
      }
      const float *left = a.data + size_t(row) * a.row_step, *right = b + column;
      for (int step = 0; step < depth; step++, left += a.column_step, right += width) {
        F32 pair[2] = {load(right), load(right + kLanes)};
        UNROLL for (int r = 0; r < kRows; r++) {
          F32 factor = splat(left[r * a.row_step]);
          UNROLL for (int h = 0; h < 2; h++) sums[r][h] = fma(factor, pair[h], sums[r][h]);
        }
      }
      UNROLL for (int r = 0; r < kRows; r++) {
        UNROLL for (int h = 0; h < 2; h++) store(to + r * width + h * kLanes, sums[r][h]);
      }
    }
}

// to += factor x from, over whole vectors.
inline void add_scaled(float factor, const float* from, float* to, int count) {
  for (int i = 0; i < count; i += kLanes) store(to + i, fma(splat(factor), load(from + i), load(to + i)));
}

// Floats that start on a cache line, as zeros.
class AlignedFloats {
 public:
  explicit AlignedFloats(size_t count) : lines_(count / kLineFloats + 1) {}

  float* at(size_t index) { return reinterpret_cast<float*>(lines_.data()) + index; }
  const float* at(size_t index) const { return reinterpret_cast<const float*>(lines_.data()) + index; }

 private:
  static constexpr int kLineFloats = kCacheLine / sizeof(float);
  struct alignas(kCacheLine) Line {
    float values[kLineFloats];
  };
  std::vector<Line> lines_;
};

}  // namespace TOKENMILL
