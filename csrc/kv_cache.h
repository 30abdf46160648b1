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
        bytes(size_t(blocks) * layers * heads * 2 * values_offset() * sizeof(uint16_t)),
        memory_(allocate(bytes)) {}

  // One head of one block: keys as [dimension][token], so that scores need no horizontal sum, then
  // values as [token][dimension].
  uint16_t* page(int block, int layer, int head) const {
    // A head's pages for neighbouring blocks lie together, so reads stream. Only a run of blocks does,
    // so that memory is touched in step with the number of blocks in use.
    constexpr int kRun = 16;
    size_t first = block / kRun * kRun, run = std::min<size_t>(kRun, blocks - first);
    size_t index = first * layers * heads + (layer * heads + head) * run + block % kRun;
    return reinterpret_cast<uint16_t*>(memory_.get()) + index * 2 * values_offset();
  }
  int values_offset() const { return kBlockSize * head_size; }

  const int blocks, layers, heads, head_size;
  const size_t bytes;

 private:
  Memory memory_;
};

}  // namespace TOKENMILL
