// Keys and values in blocks of 16 tokens: as halves, or as bytes with a scale for each token and head.
#pragma once
#include <cstring>

#include "memory.h"

namespace TOKENMILL {

constexpr int kBlockSize = 16;

class KvCache {
 public:
  KvCache(int blocks, int layers, int heads, int head_size, bool quantized)
      : blocks(blocks),
        layers(layers),
        heads(heads),
        head_size(head_size),
        quantized(quantized),
        tile_bytes(kBlockSize * (quantized ? head_size + sizeof(float) : head_size * sizeof(uint16_t))),
        block_bytes(2 * tile_bytes * layers * heads),
        bytes(block_bytes * blocks),
        memory_(allocate(bytes)) {}

  // One head of one block. Keys are [dimension][token], so that scores need no horizontal sum, and values
  // are [token][dimension]. If quantized, each tile ends with its tokens' scales.
  struct Page {
    std::byte *keys, *values;
  };

  Page page(unsigned block, int layer, int head) const {
    // A head's keys for neighbouring blocks lie together, and then its values, so reads stream. Only a run
    // of blocks does, so that memory is touched in step with the number of blocks in use.
    constexpr size_t kRun = 16;
    size_t first = block / kRun * kRun, run = std::min(kRun, blocks - first);
    size_t index = 2 * (first * layers * heads + (layer * heads + head) * run) + block % kRun;
    std::byte* keys = memory_.get() + index * tile_bytes;
    return {keys, keys + run * tile_bytes};
  }

  // A block's tiles in the order of a packed copy of it.
  std::byte* tile(unsigned block, int index) const {
    Page both = page(block, index / 2 / heads, index / 2 % heads);
    return index % 2 ? both.values : both.keys;
  }

  const int blocks, layers, heads, head_size;
  const bool quantized;
  const size_t tile_bytes, block_bytes, bytes;

 private:
  Memory memory_;
};

inline float* scales_of(std::byte* tile, size_t head_size) {
  return reinterpret_cast<float*>(tile + kBlockSize * head_size);
}

}  // namespace TOKENMILL
