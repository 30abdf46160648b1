// Packs a checkpoint's weights into panels, quantizing those that come as floats.
#include <type_traits>

#include "calibration.h"
#include "unpacked.h"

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
F32 store_scale(Halves& to, int half, F32 scale) {
  to.set(half, clamp(scale, -kMaxHalf, kMaxHalf));
  return inverse_or_zero(to.get(half));
}

template <int Bits>
void round_into(Codes<Bits>& to, int half, const Columns& w, F32 inverse, float low, float high) {
  for (int q = 0; q < kQuads; q++) {
    U32 quad{};
    for (int c = 0; c < 4; c++)
      quad |= U32((to_int(round(clamp(w[4 * q + c] * inverse, low, high))) + (1 << (Bits - 1))) & 0xff) << (8 * c);
    to.put(q, half, quad);
  }
}

void encode(const Columns& w, Int8Block& to, int half) {
  F32 range{};
  for (F32 column : w) range = max(range, abs(column));
  round_into(to.codes(0), half, w, store_scale(to.scales, half, range / 127.f), -127, 127);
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

void encode(const Columns& w, Int4Block& to, int half) {
  round_into(to.codes(0), half, w, store_scale(to.scales, half, search_int4_scale(w)), -8, 7);
}

template <class Numbers>
void encode(const Columns& w, FloatBlock<Numbers>& to, int half) {
  for (int c = 0; c < kGroup; c++) to.columns[c].set(half, w[c]);
}

template <class Block>
constexpr bool kTakesFloats = !Quantized<Block> || std::is_same_v<Block, Int4Block> || std::is_same_v<Block, Int8Block>;

using PanelRows = SourceRow[2][kLanes];

// Reads a group in the matrix's basis. Sets a lane of `faults` if a weight is beyond a half's range, as no scale may
// be.
void read_columns(const Matrix& matrix, const SourceRow (&rows)[kLanes], int group, Columns& columns, F32& faults) {
  float values[kLanes][kGroup];
  for (int lane = 0; lane < kLanes; lane++) read_group(rows[lane], group, values[lane]);
  for (int c = 0; c < kGroup; c++) {
    UNROLL for (int lane = 0; lane < kLanes; lane++) columns[c][lane] = values[lane][c];
    faults = abs(columns[c]) <= kMaxHalf ? faults : splat(1.f);
  }
  const Basis* basis = matrix.basis.get();
  if (!basis) return;
  float gain = basis->rotated ? kGroup : 1;
  for (int c = 0; c < kGroup; c++) columns[c] *= 1 / (gain * basis->scales[group * kGroup + c]);
  if (basis->rotated) rotate_vectors(columns);
}

// Returns whether every weight could be held.
template <class Block>
bool encode_panel(const Matrix& matrix, const PanelRows& rows, Block* panel) {
  F32 faults{};
  for (int group = 0; group < matrix.groups; group++)
    for (int half = 0; half < 2; half++) {
      Columns columns;
      read_columns(matrix, rows[half], group, columns, faults);
      encode(columns, panel[group], half);
    }
  return reduce_max(faults) == 0;
}

bool encode_panel(const Matrix& matrix, const PanelRows& rows, const ErrorFeedback& feedback, Int4Block* panel) {
  F32 faults{};
  ErrorFeedback::Carry carry;
  for (int group = 0; group < matrix.groups; group++) {
    Columns columns;
    PanelGroup weights;
    for (int half = 0; half < 2; half++) {
      read_columns(matrix, rows[half], group, columns, faults);
      for (int c = 0; c < kGroup; c++) weights[c][half] = columns[c];
    }
    F32 scales[2];
    feedback.round_group(group, weights, carry, scales);
    for (int half = 0; half < 2; half++) {
      for (int c = 0; c < kGroup; c++) columns[c] = weights[c][half];
      round_into(panel[group].codes(0), half, columns, store_scale(panel[group].scales, half, scales[half]), -8, 7);
    }
  }
  return reduce_max(faults) == 0;
}

// The field that has them, in a format with row scales.
constexpr size_t kRowScales = 1;

// Moves codes and scales into place as they are.
template <class Block>
bool copy_panel(const Matrix& matrix, const PanelRows& rows, Block* panel, Floats* row_scales) {
  F32 faults{};
  for (int half = 0; row_scales && half < 2; half++) {
    F32 values{};
    for (int lane = 0; lane < kLanes; lane++)
      if (const SourceRow& from = rows[half][lane]; from.source)
        values[lane] = from.source->fields[kRowScales][from.row];
    faults = abs(values) <= kMaxHalf ? faults : splat(1.f);
    row_scales->set(half, values);
  }
  for (size_t block = 0, blocks = matrix.groups / Block::kGroups; block < blocks; block++)
    for (int half = 0; half < 2; half++) {
      panel[block].set(half, [&](int field, int index) {
        F32 values{};
        for (int lane = 0; lane < kLanes; lane++)
          if (const SourceRow& from = rows[half][lane]; from.source)
            values[lane] = from.source->fields[field][(from.row * blocks + block) * Block::kFields[field] + index];
        faults = abs(values) <= kMaxHalf ? faults : splat(1.f);
        return values;
      });
      for (int group = 0; group < Block::kGroups; group++) {
        uint32_t quads[kQuads][kLanes] = {};
        for (int lane = 0; lane < kLanes; lane++)
          if (const SourceRow& from = rows[half][lane]; from.source) {
            auto* codes = static_cast<const uint8_t*>(from.source->data) + size_t(from.row) * matrix.columns;
            for (int q = 0; q < kQuads; q++)
              quads[q][lane] = load<uint32_t>(codes + (block * Block::kGroups + group) * kGroup + 4 * q);
          }
        for (int q = 0; q < kQuads; q++) {
          if constexpr (HasCodebook<Block>) {
            panel[block].put(group, q, half, load<U32>(quads[q]));
          } else {
            panel[block].codes(group).put(q, half, load<U32>(quads[q]));
          }
        }
      }
    }
  return reduce_max(faults) == 0;
}

template <class Block>
void check_source(const Matrix& matrix, const Source& source, bool coded) {
  require(source.columns == matrix.columns, "stacked matrices differ in width");
  require(coded ? source.format == matrix.format : !is_quantized(source.format) && kTakesFloats<Block>,
          "a source is not in a format that the matrix takes");
  if constexpr (Quantized<Block>) {
    size_t blocks = size_t(source.rows) * matrix.groups / Block::kGroups;
    require(!coded || source.columns % kGroup == 0, "codes must come in whole groups");
    for (size_t field = 0; coded && field < kMaxFields; field++) {
      size_t expected = HasRowScales<Block> && field == kRowScales ? source.rows : blocks * Block::kFields[field];
      require((field < source.fields.size() ? source.fields[field].size() : 0) == expected,
              "the scales do not match the codes");
    }
  }
}

template <class Group>
void read_lane(const Group& group, int half, int lane, float* to) {
  constexpr int kZero = zero_code(Group::kLevels);
  for (int q = 0; q < kQuads; q++) {
    int part = q * Group::kParts / kQuads;
    float scale = group.scale(0, part, half)[lane], offset = 0;
    if constexpr (HasOffsets<Group>) offset = group.offset(0, half)[lane];
    if constexpr (HasPartOffsets<Group>) offset = group.part_offset(0, part, half)[lane];
    int32_t quad = group.quad(0, q, half)[lane];
    for (int c = 0; c < 4; c++) to[4 * q + c] = scale * int8_t((quad >> 8 * c & 0xff) - kZero) + offset;
  }
}

size_t packed_bytes(Format format, size_t panels, int groups) {
  return with_block_type(format, [&]<class Block>() {
    require(groups % Block::kGroups == 0, "the width is not a whole number of blocks");
    return (sizeof(Block) * (groups / Block::kGroups) + (HasRowScales<Block> ? sizeof(Floats) : 0)) * panels;
  });
}

// Calls fill(rows, panel's index) for each panel that the sources cover. It returns whether their weights were valid.
template <class Fill>
void fill_panels(const Matrix& matrix, Pool& pool, int copy, int first_band, const std::vector<Source>& sources,
                 const Fill& fill) {
  require(!matrix.gated || (sources.size() == 2 && sources[0].rows == sources[1].rows),
          "a gated matrix needs a gate and an up matrix of one shape");
  int rows = 0;
  for (const Source& source : sources) rows += source.rows;
  int count = ceil_div(matrix.gated ? rows / 2 : rows, kGroup);
  require(copy >= 0 && copy < matrix.copies && first_band >= 0 && first_band + count <= matrix.bands,
          "the rows do not fit");
  std::atomic<bool> valid = true;
  pool.for_each(count * matrix.band_panels(), [&](int index, int) {
    PanelRows from;
    for (int r = 0; r < kPanelRows; r++)
      from[r / kLanes][r % kLanes] = locate(sources, matrix.gated, index * kPanelRows + r);
    if (!fill(from, copy * matrix.panels + first_band * matrix.band_panels() + index)) valid = false;
  });
  require(valid, "a weight is not a finite number within +-65504");
}

}  // namespace

Matrix::Matrix(Format format, int copies, int outputs, int columns, bool gated, const std::vector<float>& biases)
    : format(format),
      gated(gated),
      copies(copies),
      outputs(outputs),
      columns(columns),
      groups(ceil_div(columns, kGroup)),
      bands(ceil_div(outputs, kGroup)),
      panels(bands * band_panels()),
      bytes(packed_bytes(format, size_t(copies) * panels, groups)) {
  require(copies > 0 && outputs > 0 && columns > 0, "a matrix cannot be empty");
  if (biases.empty()) return;
  std::vector<Source> shapes(gated ? 2 : 1, {nullptr, format, outputs, columns, {}});
  size_t rows = shapes.size() * outputs;
  require(biases.size() == copies * rows, "the bias has the wrong length");
  for (int copy = 0; copy < copies; copy++)
    for (int row = 0; row < panels * kPanelRows; row++) {
      SourceRow from = locate(shapes, gated, row);
      bias.push_back(from.source ? biases[copy * rows + from.stacked_row] : 0);
    }
}

void Matrix::pack(Pool& pool, int copy, int first_band, const std::vector<Source>& sources) {
  require(ready() && !sources.empty(), "the matrix has no memory, basis or source");
  bool coded = is_quantized(sources[0].format);
  with_block_type(format, [&]<class Block>() {
    for (const Source& source : sources) check_source<Block>(*this, source, coded);
    fill_panels(*this, pool, copy, first_band, sources, [&](const PanelRows& from, int place) {
      if constexpr (Quantized<Block>) {
        if (coded) return copy_panel(*this, from, panel<Block>(place), row_scales<Block>(place));
      }
      if constexpr (kTakesFloats<Block>) return encode_panel(*this, from, panel<Block>(place));
      return false;
    });
  });
}

void pack_calibrated(Matrix& matrix, Pool& pool, int copy, int first_band, const std::vector<Source>& sources,
                     const ErrorFeedback& feedback) {
  require(matrix.ready() && matrix.format == Format::int4 && matrix.basis == feedback.basis,
          "the matrix is not int4 in the feedback's basis");
  for (const Source& source : sources) check_source<Int4Block>(matrix, source, false);
  fill_panels(matrix, pool, copy, first_band, sources, [&](const PanelRows& from, int place) {
    return encode_panel(matrix, from, feedback, matrix.panel<Int4Block>(place));
  });
}

void Matrix::set_codebook(const std::vector<int>& codes, const std::vector<int>& levels) {
  require(has_codebook(format) && levels.size() == 16, "the format takes no such codebook");
  auto made = std::make_shared<Codebook>();
  for (int code = 0; code < 16; code++) made->levels[code] = uint8_t(levels[code] + kInt8Bias);
  with_block_type(format, [&]<class Block>() {
    if constexpr (HasCodebook<Block>) {
      constexpr int kShifts[] = {0, 8, 4, 12, 2, 10, 6, 14};
      require(codes.size() == Block::kEntries * Block::kWidth, "the codebook has the wrong size");
      for (size_t at = 0; at < codes.size(); at++) {
        require(unsigned(codes[at]) <= (Block::kCodeBytes & 0xff), "a codebook has too many levels");
        made->entries[at / Block::kWidth] |= codes[at] << kShifts[at % Block::kWidth];
      }
    }
  });
  codebook = made;
}

void Matrix::set_up_matrix(std::shared_ptr<const Matrix> matrix) {
  require(!activated() && !matrix->activated() && matrix.get() != this && matrix->basis == basis &&
              matrix->copies == copies && matrix->outputs == outputs && matrix->columns == columns,
          "a gate and its up matrix must have one shape and basis");
  up = matrix;
}

void Matrix::unpack_row(int row, float* to) const {
  int half = row / kLanes % 2, lane = row % kLanes;
  with_block_type(format, [&]<class Block>() {
    for (int g = 0; g < groups; g++, to += kGroup) {
      const Block& block = panel<Block>(row / kPanelRows)[g / Block::kGroups];
      if constexpr (Quantized<Block>) {
        Unpacked<Block> group;
        unpack(block, g % Block::kGroups, row_scales<Block>(row / kPanelRows), codebook.get(), group);
        read_lane(group, half, lane, to);
        GroupValues values;
        std::memcpy(values, to, sizeof values);
        if (basis->rotated) rotate_group(values);
        for (int c = 0; c < kGroup; c += kLanes)
          store(to + c, values[c / kLanes] * load(&basis->scales[g * kGroup + c]));
      } else {
        for (int c = 0; c < kGroup; c++) to[c] = block.columns[c].get(half)[lane];
      }
    }
  });
}

}  // namespace TOKENMILL
