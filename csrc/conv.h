// A depthwise causal convolution, whose recurrent state is its last few inputs.
#pragma once
#include "buffer.h"
#include "step.h"

namespace TOKENMILL {

// Where a layer keeps inputs within a state. Position p is in row p % rows, so rejecting drafts needs no cursor.
struct Ring {
  size_t offset;
  int rows;

  size_t row_offset(int position, int width) const { return offset + size_t(position % rows) * width * sizeof(float); }
  size_t end(int width) const { return offset + size_t(rows) * width * sizeof(float); }
};

struct ConvLayer {
  std::vector<std::vector<float>> taps;  // [tap][channel], oldest input first.
  std::vector<float> bias;               // One for each channel.
  Ring own, snapshot;

  int width() const { return int(bias.size()); }
  int history() const { return int(taps.size()) - 1; }
};

// Each output is the bias plus its taps in one order, so its bits do not depend on where a chunk starts.
void causal_conv(Pool& pool, const Step& step, const KvCache& cache, const ConvLayer& layer, const Buffer& x,
                 Buffer& out);

// Copies a chunk's last inputs, which are x's first columns, into its snapshots and its own state. The latter gets
// those that the next chunk needs if it takes back `drafts` tokens.
void save_conv_inputs(const KvCache& cache, const ConvLayer& layer, const Chunk& chunk, const Buffer& x, int drafts);

}  // namespace TOKENMILL
