// Weights, packed at load into the one layout that serves 1 token or 500.
//
// A panel is two vectors of rows, stored as a run of groups of 32 columns. Each lane belongs to one row,
// so a product needs no horizontal sum and one broadcast of activations feeds both vectors.
#pragma once
#include <string>
#include <vector>

#include "buffer.h"
#include "pool.h"
#include "reading.h"

namespace TOKENMILL {

enum class Format { int4, int8, float16, bfloat16, float32 };

constexpr int kPanelRows = 2 * kLanes;
constexpr int kQuads = kGroup / 4;  // A lane of bytes holds four columns.

struct Int8Group {
  I32 quads[kQuads][2];
  uint16_t scales[2][kLanes];

  I32 quad(int index, int half) const { return quads[index][half]; }
};

struct Int4Group {
  U32 pairs[kQuads / 2][2];  // An even quad in the low nibbles, the next in the high ones; stored plus 8.
  uint16_t scales[2][kLanes];

  I32 quad(int index, int half) const { return I32(pairs[index / 2][half] >> (index % 2 * 4) & 0x0f0f0f0f); }
};

struct Float16Group {
  uint16_t columns[kGroup][2][kLanes];

  F32 column(int index, int half) const { return load_half(columns[index][half]); }
};

struct BFloat16Group {
  U32 columns[kGroup];  // The first vector of rows in the low halves, the second in the high.

  F32 column(int index, int half) const { return F32(half ? columns[index] & 0xffff0000 : columns[index] << 16); }
};

struct Float32Group {
  F32 columns[kGroup][2];

  F32 column(int index, int half) const { return columns[index][half]; }
};

template <class Group>
concept Quantized = requires(Group group) { group.scales; };

// Calls body.template operator()<Group>() for the format's group type.
template <class Body>
inline auto with_group_type(Format format, Body&& body) {
  switch (format) {
    case Format::int4:
      return body.template operator()<Int4Group>();
    case Format::int8:
      return body.template operator()<Int8Group>();
    case Format::float16:
      return body.template operator()<Float16Group>();
    case Format::bfloat16:
      return body.template operator()<BFloat16Group>();
    default:
      return body.template operator()<Float32Group>();
  }
}

// A row-major matrix as the checkpoint stores it.
struct Source {
  const void* data;
  Format format;
  int rows, columns;
};

// How to choose the basis of a quantized matrix.
enum class Conditioning {
  none,
  // Spreads an outlier among the activations over its group, instead of letting it coarsen the others.
  // That halves the error of int8, where activations cause most of it, but adds to that of int4.
  rotate,
  // Evens out the columns' sizes, so that those with small weights keep some precision.
  balance,
};

struct Matrix {
  // Stacks the sources. A gated matrix has two, gate and up, and each panel takes a vector of rows from
  // both. `biases` is empty or has a value for each source row. Throws if a weight cannot be held.
  Matrix(Pool& pool, Arena& arena, const std::vector<Source>& sources, const std::vector<float>& biases, Format format,
         bool gated, Conditioning conditioning);

  template <class Group>
  Group* panel(int index) const {
    return reinterpret_cast<Group*>(memory.get()) + size_t(index) * groups;
  }
  bool quantized() const { return format == Format::int4 || format == Format::int8; }

  // Writes a stored row as floats in the checkpoint's basis, in whole groups.
  void unpack_row(int row, float* to) const;

  std::string name;  // For the profile.
  Format format;
  bool gated;
  int outputs, columns, groups, panels;
  size_t bytes;
  Memory memory;
  std::shared_ptr<const Basis> basis;  // Null unless quantized.
  std::vector<float> bias;             // In stored row order; empty if there is none.
};

// out = x W^T + bias, or silu(gate) * up of that for a gated matrix.
void matmul(Pool& pool, const Buffer& x, const Matrix& weights, Buffer& out, Reading reading);

}  // namespace TOKENMILL
