// Gated DeltaNet: a short convolution, a matrix of state for each value head, and a gated norm.
#pragma once
#include "conv.h"
#include "rows.h"

namespace TOKENMILL {

constexpr int kMaxDeltaHeadSize = 256, kMaxDeltaTaps = 16;

struct DeltaRuleLayer {
  int key_heads, key_size, value_size;
  std::vector<int> key_head_of;  // For each value head.
  ConvLayer conv;                // Over q, k and v.
  // For each value head: a token multiplies its state by exp(rate x softplus(a + bias)).
  std::vector<float> decay_rates, decay_biases;
  Norm norm;
  // Of the matrices. A request's own stand before any drafts, and accepted ones are run again from the rings.
  size_t own_offset, snapshot_offset;
  Ring gates;  // A row has a draft's b and a, and then padding.
  int gate_row_floats;

  int value_heads() const { return int(key_head_of.size()); }
  int key_width() const { return key_heads * key_size; }
  int value_width() const { return value_heads() * value_size; }
  int conv_width() const { return 2 * key_width() + value_width(); }
  int history() const { return conv.history(); }
  size_t matrix_bytes() const { return size_t(key_size) * value_width() * sizeof(float); }
};

// Goes token by token, each in one order of operations, so no bit depends on chunks, batches, drafts or threads.
class DeltaRule {
 public:
  explicit DeltaRule(DeltaRuleLayer layer);

  void run(Pool& pool, const Step& step, const KvCache& cache, const Buffer& qkvz, const Buffer& ba, Buffer& out);

  const DeltaRuleLayer layer;

 private:
  // One chunk, for some value heads that share a key head. They are a range of `order_`. With many threads, it is
  // one of the equal `parts` of a single head's columns.
  struct Item {
    int chunk, first, end;
    int part = 0, parts = 1;
  };
  class Worker;

  int parts_of_head(const Step& step, const Chunk& chunk, int threads) const;
  void plan(const Step& step, int threads);

  std::vector<int> order_;  // The value heads by their key heads, which is also their matrices' order in a state.
  std::vector<Item> items_;
  std::vector<int> parted_rows_;  // Those whose heads are computed in parts, and so normed afterwards.
};

}  // namespace TOKENMILL
