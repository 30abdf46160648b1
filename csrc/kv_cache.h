// Keys and values as halves, in blocks of 16 tokens.
#pragma once
#include "memory.h"

namespace TOKENMILL {

constexpr int kBlockSize = 16;

class KvCache {
 public:
  KvCache(int blocks, int layers, int heads, int head_size)
      : blocks(blocks),
        layers(layers),
        heads(heads),
        head_size(head_size),
        bytes(size_t(blocks) * layers * heads * 2 * kBlockSize * head_size * sizeof(uint16_t)),
        memory_(allocate(bytes)) {}

  // One head of one block. Keys are [dimension][token], so that scores need no horizontal sum, and values
  // are [token][dimension].
  struct Page {
    uint16_t *keys, *values;
  };

  Page page(unsigned block, int layer, int head) const {
    // A head's keys for neighbouring blocks lie together, and then its values, so reads stream. Only a run
    // of blocks does, so that memory is touched in step with the number of blocks in use.
    constexpr size_t kRun = 16;
    size_t first = block / kRun * kRun, run = std::min(kRun, blocks - first), size = kBlockSize * head_size;
    size_t index = 2 * (first * layers * heads + (layer * heads + head) * run) + block % kRun;
    uint16_t* keys = reinterpret_cast<uint16_t*>(memory_.get()) + index * size;
    return {keys, keys + run * size};
  }

  const int blocks, layers, heads, head_size;
  const size_t bytes;

 private:
  Memory memory_;
};

}  // namespace TOKENMILL
