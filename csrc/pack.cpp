// Quantizes a checkpoint's weights and packs them into panels.
#include <cmath>
#include <stdexcept>
#include <type_traits>

#include "matrix.h"

namespace TOKENMILL {
namespace {

// One group of one vector of rows: columns[c] holds column c of each row.
using Columns = F32[kGroup];

struct SourceRow {
  const Source* source = nullptr;  // None for padding.
  int row = 0, stacked_row = 0;
};

SourceRow locate(const std::vector<Source>& sources, bool gated, int stored_row) {
  if (gated) {
    int half = stored_row / kLanes % 2, row = stored_row / kPanelRows * kLanes + stored_row % kLanes;
    return row < sources[half].rows ? SourceRow{&sources[half], row, half * sources[0].rows + row} : SourceRow{};
  }
  int row = stored_row;
  for (const Source& source : sources) {
    if (row < source.rows) return {&source, row, stored_row};
    row -= source.rows;
  }
  return {};
}

void read_group(const SourceRow& from, int group, float* to) {
  std::fill_n(to, kGroup, 0.f);
  if (!from.source) return;
  const Source& source = *from.source;
  size_t start = size_t(from.row) * source.columns + group * kGroup;
  int count = std::min(kGroup, source.columns - group * kGroup);
  if (source.format == Format::float32) {
    std::copy_n(static_cast<const float*>(source.data) + start, count, to);
    return;
  }
  const uint16_t* bits = static_cast<const uint16_t*>(source.data) + start;
  uint16_t padded[kGroup];
  if (count < kGroup) {
    std::fill(std::copy_n(bits, count, padded), padded + kGroup, 0);
    bits = padded;
  }
  for (int c = 0; c < kGroup; c += kLanes) {
    U32 wide = __builtin_convertvector(load<U16>(bits + c), U32);
    store(to + c, source.format == Format::float16 ? load_half(bits + c) : F32(wide << 16));
  }
}

F32 inverse_or_zero(F32 v) { return abs(v) > 1e-30f ? 1.f / v : F32{}; }

// Stores the scale, and returns the inverse of what was stored so that its rounding adds no error.
F32 store_scale(uint16_t* to, F32 scale) {
  store_half(to, clamp(scale, -kMaxHalf, kMaxHalf));
  return inverse_or_zero(load_half(to));
}

U32 pack_quad(const F32* columns, F32 inverse, float low, float high, int bias) {
  U32 quad{};
  for (int c = 0; c < 4; c++)
    quad |= U32((to_int(round(clamp(columns[c] * inverse, low, high))) + bias) & 0xff) << (8 * c);
  return quad;
}

void pack(const Columns& w, Int8Group& to, int half) {
  F32 range{};
  for (F32 column : w) range = max(range, abs(column));
  F32 inverse = store_scale(to.scales[half], range / 127.f);
  for (int q = 0; q < kQuads; q++) to.quads[q][half] = I32(pack_quad(w + 4 * q, inverse, -127, 127, kInt8Bias));
}

// Tries several ways to map the extreme weight near -8, and keeps the scale with the least squared error.
// Errors count in proportion to their weight's size: clipping a large weight hurts a model the most.
F32 search_int4_scale(const Columns& w) {
  F32 extreme{};
  for (F32 column : w) extreme = abs(column) > abs(extreme) ? column : extreme;
  F32 unit = inverse_or_zero(extreme), best_scale{}, best_fit{};
  for (float level = -9; level <= -7; level += 0.25f) {
    F32 inverse = unit * level, cross{}, square{};
    for (F32 column : w) {
      F32 q = round(clamp(column * inverse, -8, 7));
      F32 weighted = q * abs(column * unit);
      cross = fma(column, weighted, cross);
      square = fma(q, weighted, square);
    }
    F32 scale = cross * inverse_or_zero(square), fit = scale * cross;
    best_scale = fit > best_fit ? scale : best_scale;
    best_fit = max(fit, best_fit);
  }
  return best_scale;
}

void pack(const Columns& w, Int4Group& to, int half) {
  F32 inverse = store_scale(to.scales[half], search_int4_scale(w));
  for (int p = 0; p < kQuads / 2; p++)
    to.pairs[p][half] = pack_quad(w + 8 * p, inverse, -8, 7, 8) | pack_quad(w + 8 * p + 4, inverse, -8, 7, 8) << 4;
}

void pack(const Columns& w, Float16Group& to, int half) {
  for (int c = 0; c < kGroup; c++) store_half(to.columns[c][half], w[c]);
}

// Used only for sources that are bfloat16 already, so cutting off the low bits loses nothing.
void pack(const Columns& w, BFloat16Group& to, int half) {
  for (int c = 0; c < kGroup; c++) to.columns[c] |= half ? U32(w[c]) & 0xffff0000 : U32(w[c]) >> 16;
}

void pack(const Columns& w, Float32Group& to, int half) {
  for (int c = 0; c < kGroup; c++) to.columns[c][half] = w[c];
}

// The size of each column relative to the others, softened: evening them out fully is worse for some models.
std::vector<float> column_sizes(Pool& pool, const Matrix& matrix, const std::vector<Source>& sources) {
  constexpr int kSampledRows = 512;
  constexpr float kSoftening = 0.75f, kWidest = 8;
  std::vector<float> sizes(matrix.groups * kGroup);
  // Counted in the checkpoint's order, so that every instruction set samples the same rows.
  int rows = matrix.outputs * (matrix.gated ? 2 : 1), stride = ceil_div(rows, kSampledRows) | 1;
  pool.for_each(matrix.groups, [&](int group, int) {
    float values[kGroup], squares[kGroup] = {};
    for (int row = 0; row < rows; row += stride) {
      read_group(locate(sources, false, row), group, values);
      for (int c = 0; c < kGroup; c++) squares[c] += values[c] * values[c];
    }
    std::copy_n(squares, kGroup, &sizes[group * kGroup]);
  });
  double mean = 0;
  for (float size : sizes) mean += size / matrix.columns;
  for (float& size : sizes)
    size = mean > 0 ? std::clamp<float>(std::pow(size / mean, kSoftening / 2), 1 / kWidest, kWidest) : 1;
  return sizes;
}

Basis choose_basis(Pool& pool, const Matrix& matrix, const std::vector<Source>& sources, Conditioning conditioning) {
  if (conditioning == Conditioning::balance) return {column_sizes(pool, matrix, sources), false};
  bool rotated = conditioning == Conditioning::rotate;
  return {std::vector<float>(matrix.groups * kGroup, rotated ? 1.f / kGroup : 1), rotated};
}

// Returns whether every weight was within the range of a half, as scales must be.
template <class Group>
bool pack_panel(const Matrix& matrix, const std::vector<Source>& sources, int panel) {
  SourceRow rows[2][kLanes];
  for (int r = 0; r < kPanelRows; r++)
    rows[r / kLanes][r % kLanes] = locate(sources, matrix.gated, panel * kPanelRows + r);
  F32 faults{};
  for (int group = 0; group < matrix.groups; group++)
    for (int half = 0; half < 2; half++) {
      float values[kLanes][kGroup];
      for (int lane = 0; lane < kLanes; lane++) read_group(rows[half][lane], group, values[lane]);
      Columns columns;
      for (int c = 0; c < kGroup; c++) {
        UNROLL for (int lane = 0; lane < kLanes; lane++) columns[c][lane] = values[lane][c];
        faults = abs(columns[c]) <= kMaxHalf ? faults : splat(1.f);
      }
      if (const Basis* basis = matrix.basis.get(); basis && basis->rotated) {
        rotate_vectors(columns);
      } else if (basis) {
        for (int c = 0; c < kGroup; c++) columns[c] *= 1 / basis->scales[group * kGroup + c];
      }
      pack(columns, matrix.panel<Group>(panel)[group], half);
    }
  return reduce_max(faults) == 0;
}

}  // namespace

Matrix::Matrix(Pool& pool, Arena& arena, const std::vector<Source>& sources, const std::vector<float>& biases,
               Format format, bool gated, Conditioning conditioning)
    : format(format), gated(gated), outputs(0), columns(sources.at(0).columns), groups(ceil_div(columns, kGroup)) {
  int rows = 0;
  for (const Source& source : sources) {
    if (source.columns != columns) throw std::invalid_argument("stacked matrices differ in width");
    rows += source.rows;
  }
  if (gated && (sources.size() != 2 || sources[0].rows != sources[1].rows))
    throw std::invalid_argument("a gated matrix needs a gate and an up matrix of one shape");
  if (!biases.empty() && int(biases.size()) != rows) throw std::invalid_argument("the bias has the wrong length");
  outputs = gated ? rows / 2 : rows;
  panels = round_up(outputs, kGroup) * (gated ? 2 : 1) / kPanelRows;

  if (quantized()) basis = std::make_shared<Basis>(choose_basis(pool, *this, sources, conditioning));
  std::atomic<bool> valid = true;
  with_group_type(format, [&]<class Group>() {
    bytes = sizeof(Group) * groups * panels;
    memory = arena.take(bytes);
    pool.for_each(panels, [&](int panel, int) {
      if (!pack_panel<Group>(*this, sources, panel)) valid = false;
    });
  });
  if (!valid) throw std::invalid_argument("a weight is not a finite number within +-65504");

  if (!biases.empty())
    for (int row = 0; row < panels * kPanelRows; row++) {
      SourceRow from = locate(sources, gated, row);
      bias.push_back(from.source ? biases[from.stacked_row] : 0);
    }
}

void Matrix::unpack_row(int row, float* to) const {
  int half = row / kLanes % 2, lane = row % kLanes;
  with_group_type(format, [&]<class Group>() {
    const Group* group = panel<Group>(row / kPanelRows);
    for (int g = 0; g < groups; g++, group++, to += kGroup) {
      if constexpr (Quantized<Group>) {
        float scale = load_half(group->scales[half])[lane];
        int bias = std::is_same_v<Group, Int4Group> ? 8 : kInt8Bias;
        for (int c = 0; c < kGroup; c++) to[c] = scale * int8_t((group->quad(c / 4, half)[lane] >> c % 4 * 8) - bias);
        GroupValues values;
        std::memcpy(values, to, sizeof values);
        if (basis->rotated) rotate_group(values);
        for (int c = 0; c < kGroup; c += kLanes)
          store(to + c, values[c / kLanes] * load(&basis->scales[g * kGroup + c]));
      } else {
        for (int c = 0; c < kGroup; c++) to[c] = group->column(c, half)[lane];
      }
    }
  });
}

}  // namespace TOKENMILL
