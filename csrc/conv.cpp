#include "conv.h"

#include "rows.h"

namespace TOKENMILL {
namespace {

// A chunk's inputs by position: its own rows, and before them those in the state that it starts from.
struct Inputs {
  const KvCache& cache;
  const ConvLayer& layer;
  const Chunk& chunk;
  const Buffer& x;

  // Earlier positions are zeros.
  int first() const { return chunk.state.read.empty() ? chunk.start : std::max(0, chunk.start - layer.history()); }

  // Valid until this thread's next call.
  const float* at(int position) const {
    if (position >= chunk.start) return x.row(chunk.first_row + position - chunk.start);
    static thread_local std::vector<float> row;
    row.resize(layer.width());
    const Ring& ring = chunk.state.continues() ? layer.own : layer.snapshot;
    cache.read_state(chunk.state.read, ring.row_offset(position, layer.width()), layer.width() * sizeof(float),
                     row.data());
    return row.data();
  }

  // Copies what the ring has room for, of the positions from `begin` to before `end`.
  void save(std::span<const int> blocks, const Ring& ring, int begin, int end) const {
    for (int position = std::max(begin, end - ring.rows); position < end; position++)
      cache.write_state(blocks, ring.row_offset(position, layer.width()), layer.width() * sizeof(float), at(position));
  }
};

}  // namespace

void causal_conv(Pool& pool, const Step& step, const KvCache& cache, const ConvLayer& layer, const Buffer& x,
                 Buffer& out) {
  map_rows(pool, int(step.rows.size()), out, [&](int row, float* sums) {
    const Row& own = step.rows[row];
    Inputs inputs{cache, layer, step.chunks[own.chunk], x};
    std::copy_n(layer.bias.data(), x.width, sums);
    int oldest = own.position - layer.history();
    for (int position = std::max(oldest, inputs.first()); position <= own.position; position++) {
      const float *input = inputs.at(position), *tap = layer.taps[position - oldest].data();
      for (int i = 0, width = x.width; i < width; i++) sums[i] += input[i] * tap[i];
    }
  });
  // Only now may a state be overwritten.
  for_each_row(pool, int(step.chunks.size()), [&](int index, int) {
    const Chunk& chunk = step.chunks[index];
    if (!chunk.state.write.empty()) save_conv_inputs(cache, layer, chunk, x, layer.own.rows - layer.history());
  });
}

void save_conv_inputs(const KvCache& cache, const ConvLayer& layer, const Chunk& chunk, const Buffer& x, int drafts) {
  const StateBlocks& state = chunk.state;
  Inputs inputs{cache, layer, chunk, x};
  // A request's own state comes last, since its snapshots may read it.
  for (auto& [position, blocks] : state.snapshots) inputs.save(blocks, layer.snapshot, inputs.first(), position);
  int first_new = state.continues() ? chunk.start : inputs.first();
  inputs.save(state.write, layer.own, std::max(first_new, chunk.end() - drafts - layer.history()), chunk.end());
}

}  // namespace TOKENMILL
