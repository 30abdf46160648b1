// Finds the size of each column of a matrix's inputs, and their main directions by subspace iteration.
#include <cmath>

#include "calibration.h"

namespace TOKENMILL {
namespace {

// Inputs are widened to floats a tile at a time, which stays in the first-level cache.
constexpr int kTileRows = 32, kTileGroups = 4, kTileColumns = kTileGroups * kGroup;
// A direction that keeps less of its squared length than this, beside the earlier ones, is rounding noise.
constexpr float kLeastNewShare = 1e-7f;

class Inputs {
 public:
  Inputs(Pool& pool, const Buffer& x, int first_row, int rows, float cap)
      : row_tiles(ceil_div(rows, kTileRows)),
        column_tiles(ceil_div(x.groups, kTileGroups)),
        x_(x),
        first_row_(first_row),
        weights_(rows, 1.f) {
    // A sequence's first token can be a thousand times the size of the others, and would hide them.
    std::vector<float> squares(rows);
    pool.for_each(rows, [&](int row, int) {
      F32 sum{};
      for (int tile = 0; tile < column_tiles; tile++) {
        alignas(kCacheLine) float values[kTileColumns];
        read(row, tile, values);
        for (int c = 0; c < kTileColumns; c += kLanes) sum = fma(load(values + c), load(values + c), sum);
      }
      float total = reduce_sum(sum);
      squares[row] = std::isfinite(total) ? total : kInfinity;
    });
    std::vector<float> sorted = squares;
    std::ranges::nth_element(sorted, sorted.begin() + rows / 2);
    float most = cap * sorted[rows / 2];
    for (int row = 0; row < rows; row++)
      weights_[row] = std::sqrt((squares[row] > most ? most / squares[row] : 1) / rows);
  }

  int columns_in(int column_tile) const {
    return std::min(kTileGroups, x_.groups - column_tile * kTileGroups) * kGroup;
  }

  // Weighted so that X^T X is H, and with zeros beyond the edges.
  void read(int row, int column_tile, float* to) const {
    int count = row < int(weights_.size()) ? columns_in(column_tile) : 0;
    if (count) read_groups(x_, first_row_ + row, column_tile * kTileGroups, count / kGroup, to);
    for (int c = 0; c < count; c += kLanes) store(to + c, load(to + c) * weights_[row]);
    std::fill(to + count, to + kTileColumns, 0.f);
  }

  struct alignas(kCacheLine) Tile {
    float values[kTileRows * kTileColumns];
  };

  void read_tile(int row_tile, int column_tile, Tile& tile) const {
    for (int r = 0; r < kTileRows; r++) read(row_tile * kTileRows + r, column_tile, tile.values + r * kTileColumns);
  }

  const int row_tiles, column_tiles;

 private:
  const Buffer& x_;
  int first_row_;
  std::vector<float> weights_;
};

float dot(const float* a, const float* b, int count) {
  F32 sums[2] = {};
  for (int i = 0; i < count; i += 2 * kLanes) {
    UNROLL for (int h = 0; h < 2; h++) sums[h] = fma(load(a + i + h * kLanes), load(b + i + h * kLanes), sums[h]);
  }
  return reduce_sum(sums[0] + sums[1]);
}

// Modified Gram-Schmidt, on the columns of [rows][rank].
void orthonormalize(Pool& pool, float* matrix, int rows, int rank) {
  AlignedFloats columns(size_t(rank) * rows);
  auto column = [&](int index) { return columns.at(size_t(index) * rows); };
  std::vector<float> first_squares(rank);
  pool.for_each(rank, [&](int index, int) {
    for (int row = 0; row < rows; row++) column(index)[row] = matrix[size_t(row) * rank + index];
    first_squares[index] = dot(column(index), column(index), rows);
  });
  for (int index = 0; index < rank; index++) {
    float* own = column(index);
    float square = dot(own, own, rows);
    float factor = square > kLeastNewShare * first_squares[index] ? 1 / std::sqrt(square) : 0;
    for (int row = 0; row < rows; row++) own[row] *= factor;
    pool.for_each(rank - index - 1, [&](int later, int) {
      float* other = column(index + 1 + later);
      add_scaled(-dot(own, other, rows), own, other, rows);
    });
  }
  for (int row = 0; row < rows; row++)
    for (int index = 0; index < rank; index++) matrix[size_t(row) * rank + index] = column(index)[row];
}

}  // namespace

void read_groups(const Buffer& x, int row, int first_group, int groups, float* to) {
  if (!x.quantized) {
    std::copy_n(x.row(row) + first_group * kGroup, groups * kGroup, to);
    return;
  }
  for (int group = first_group; group < first_group + groups; group++, to += kGroup) {
    const QuantizedGroup& from = x.row<QuantizedGroup>(row)[group];
    float scale = x.basis->rotated ? from.scale * (1.f / kGroup) : from.scale;
    GroupValues values;
    UNROLL for (int c = 0; c < kGroup; c += kLanes) values[c / kLanes] = load_bytes(from.values + c) * scale;
    if (x.basis->rotated) rotate_group(values);
    UNROLL for (int c = 0; c < kGroup; c += kLanes)
        store(to + c, values[c / kLanes] / load(&x.basis->scales[group * kGroup + c]));
  }
}

void measure_inputs(Pool& pool, const Buffer& x, int first_row, int rows, float cap, int rank, int iterations,
                    float* mean_squares, float* factors) {
  require(first_row >= 0 && rows > 0 && rows <= x.rows - first_row, "the buffer has no such rows");
  require(!x.quantized || x.basis, "the buffer is no matrix's input");
  require(rank >= 0 && rank <= kMaxRank && rank % kGroup == 0 && iterations > 0, "the rank is invalid");
  const Inputs inputs(pool, x, first_row, rows, cap);
  const int columns = x.groups * kGroup, padded_rows = inputs.row_tiles * kTileRows;
  AlignedFloats directions(size_t(columns) * rank);

  // The first guess at the directions is a sample of the rows.
  pool.for_each(inputs.column_tiles, [&](int tile, int) {
    int first = tile * kTileColumns, count = inputs.columns_in(tile);
    F32 sums[kTileColumns / kLanes] = {};
    alignas(kCacheLine) float values[kTileColumns];
    for (int row = 0; row < rows; row++) {
      inputs.read(row, tile, values);
      for (int c = 0; c < kTileColumns; c += kLanes) sums[c / kLanes] += load(values + c) * load(values + c);
    }
    std::memcpy(mean_squares + first, sums, count * sizeof(float));
    for (int index = 0; index < rank; index++) {
      inputs.read(int(int64_t(index) * rows / rank), tile, values);
      for (int c = 0; c < count; c++) *directions.at(size_t(first + c) * rank + index) = values[c];
    }
  });
  if (!rank) return;

  for (int iteration = 0; iteration < iterations; iteration++) {
    // These are directions of the correlation, or a few large columns would take them all.
    for (int c = 0; c < columns; c++) {
      float inverse = mean_squares[c] > 1e-30f ? 1 / mean_squares[c] : 0;
      for (int index = 0; index < rank; index++) *directions.at(size_t(c) * rank + index) *= inverse;
    }
    AlignedFloats scores(size_t(padded_rows) * rank);
    // An item has several tiles of rows, which share each read of the directions.
    constexpr int kItemTiles = 4;
    pool.for_each(ceil_div(inputs.row_tiles, kItemTiles), [&](int item, int) {
      Inputs::Tile tile;
      for (int across = 0; across < inputs.column_tiles; across++)
        for (int down = item * kItemTiles; down < std::min(inputs.row_tiles, (item + 1) * kItemTiles); down++) {
          inputs.read_tile(down, across, tile);
          add_product({tile.values, kTileColumns, 1}, directions.at(size_t(across) * kTileColumns * rank),
                      scores.at(size_t(down) * kTileRows * rank), kTileRows, inputs.columns_in(across), rank);
        }
    });
    orthonormalize(pool, scores.at(0), padded_rows, rank);
    // With orthonormal scores Q, F = X^T Q gives an F F^T that nowhere exceeds H.
    pool.for_each(inputs.column_tiles, [&](int across, int) {
      Inputs::Tile tile;
      float* own = directions.at(size_t(across) * kTileColumns * rank);
      std::fill_n(own, inputs.columns_in(across) * rank, 0.f);
      for (int down = 0; down < inputs.row_tiles; down++) {
        inputs.read_tile(down, across, tile);
        add_product({tile.values, 1, kTileColumns}, scores.at(size_t(down) * kTileRows * rank), own,
                    inputs.columns_in(across), kTileRows, rank);
      }
    });
  }
  std::copy_n(directions.at(0), size_t(columns) * rank, factors);
}

}  // namespace TOKENMILL
