// Weights, packed at load into the one layout that serves 1 token or 500.
#pragma once
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "buffer.h"
#include "formats.h"
#include "pool.h"
#include "reading.h"

namespace TOKENMILL {

// Rows of a matrix, as floats or else as a byte for each code with the fields that scale them.
struct Source {
  const void* data;
  Format format;
  int rows, columns;
  std::vector<std::span<const float>> fields;
};

// g x sigmoid(g x (slope + cubic x g^2)) x (up + shift), once g is at most `limit` and up is within it.
struct Activation {
  float slope = 1, cubic = 0, limit = kInfinity, shift = 0;
};

// x sigmoid(x (slope + cubic s + quintic s^2)), where s is x^2 up to 49.
struct UngatedActivation {
  float slope, cubic, quintic;

  F32 operator()(F32 x) const {
    F32 square = min(x * x, splat(49.f));
    F32 inner = fma(splat(quintic * -kLog2E), square, splat(cubic * -kLog2E));
    F32 exponent = x * fma(inner, square, splat(slope * -kLog2E));
    return x / (1.f + exp2(min(exponent, splat(126.f))));
  }
};

// One or more `copies` of one shape, such as experts. In a gated matrix, each panel has a vector of rows from the
// gate and one from the up matrix. A band is the panels that give one group of outputs.
struct Matrix {
  // `biases` is empty, or has a value for each row of each copy, the gate's before the up matrix's.
  Matrix(Format format, int copies, int outputs, int columns, bool gated, const std::vector<float>& biases);

  // Fills zeroed bands from `first_band` on. The sources are stacked, or are the gate and the up matrix. Floats are
  // quantized, while codes must be in this format. Throws if a weight cannot be held.
  void pack(Pool& pool, int copy, int first_band, const std::vector<Source>& sources);

  // `codes` has those of each entry's columns in turn. `levels` has 16, as `Codebook` describes.
  void set_codebook(const std::vector<int>& codes, const std::vector<int>& levels);

  // Makes this the gate of an up matrix in another format, which cannot share its panels.
  void set_up_matrix(std::shared_ptr<const Matrix> matrix);

  // Writes a stored row as floats in the checkpoint's basis, in whole groups.
  void unpack_row(int row, float* to) const;

  template <class Block>
  Block* panel(int index) const {
    return reinterpret_cast<Block*>(memory.get()) + size_t(index) * (groups / Block::kGroups);
  }
  // A panel's, for a format that has them.
  template <class Block>
  Floats* row_scales(int index) const {
    if constexpr (HasRowScales<Block>) return reinterpret_cast<Floats*>(panel<Block>(copies * panels)) + index;
    return nullptr;
  }
  // Whether its input is. Floats that are stacked with quantized weights share their input.
  bool quantized() const { return is_quantized(format) || basis; }
  bool activated() const { return gated || up || ungated_activation; }
  bool ready() const {
    bool is_up_ready = !up || (up->ready() && up->basis == basis);
    return memory && quantized() == bool(basis) && has_codebook(format) == bool(codebook) && is_up_ready;
  }
  int band_panels() const { return kGroup * (gated ? 2 : 1) / kPanelRows; }

  const Format format;
  const bool gated;
  const int copies, outputs, columns, groups;
  const int bands, panels;  // In one copy.
  const size_t bytes;
  std::string name;  // For the profile.
  Activation activation;
  std::optional<UngatedActivation> ungated_activation;
  Memory memory;
  std::shared_ptr<const Basis> basis;  // Null unless quantized.
  std::shared_ptr<const Codebook> codebook;
  std::shared_ptr<const Matrix> up;
  std::vector<float> bias;  // In stored row order; empty if there is none.
  // The smallest batch that is multiplied on the matrix extension, if any is.
  std::optional<int> extension_min_tokens;
};

// Some rows of x, times one copy of a matrix, written to the same rows of the output from `column` on.
struct Product {
  const Matrix* weights;
  int copy, first, tokens, column;
};

// out = x W^T + bias, or the activation of that if it has one. All the products share one stage.
void matmul(Pool& pool, const Buffer& x, std::span<const Product> products, Buffer& out, Reading reading);

}  // namespace TOKENMILL
