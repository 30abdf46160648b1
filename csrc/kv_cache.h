// One pool of equal blocks. A block holds the keys and values of 16 tokens, or a piece of a recurrent state.
#pragma once
#include <cstring>
#include <span>
#include <vector>

#include "memory.h"
#include "simd.h"

namespace TOKENMILL {

constexpr int kBlockSize = 16;

// A block is a string of bytes, cut into stripes. The same stripe of neighbouring blocks lies together, so that reads
// of one head's keys stream.
class KvCache {
 public:
  // If `quantized`, keys and values are bytes with a scale for each token and head. Otherwise they are halves.
  // Builds that attend in integers hold both kinds as kv_int16.h says.
  KvCache(int blocks, size_t block_bytes, size_t stripe_bytes, bool quantized)
      : blocks(blocks),
        quantized(quantized),
        block_bytes(block_bytes),
        stripe_bytes(stripe_bytes),
        bytes(block_bytes * blocks),
        memory_(allocate(bytes)) {
    require(blocks >= 0 && stripe_bytes > 0 && stripe_bytes % kCacheLine == 0 && block_bytes % stripe_bytes == 0,
            "a block is not a whole number of aligned stripes");
  }

  // An offset in a block, divided once so that attention need not.
  struct Place {
    size_t stripe, offset;
  };

  // One head's two tiles. Keys are [dimension][token], so that scores need no horizontal sum, and values
  // are [token][dimension]. If quantized, each tile ends with its tokens' scales.
  struct Head {
    Place keys, values;
  };
  struct Page {
    std::byte *keys, *values;
  };

  Place place(size_t offset) const { return {offset / stripe_bytes, offset % stripe_bytes}; }

  std::byte* at(unsigned block, Place place) const {
    // Only a run of blocks is interleaved, so that memory is touched in step with the number of blocks in use.
    constexpr size_t kRun = 16;
    size_t first = block / kRun * kRun, run = std::min(kRun, blocks - first);
    return memory_.get() + first * block_bytes + (place.stripe * run + block % kRun) * stripe_bytes + place.offset;
  }

  Page page(unsigned block, const Head& head) const { return {at(block, head.keys), at(block, head.values)}; }

  size_t tile_bytes(int head_size) const {
    return kBlockSize * (quantized ? head_size + sizeof(float) : head_size * sizeof(uint16_t));
  }

  // The heads of a layer whose KV starts at `offset` in each block. Throws unless every tile is within a stripe.
  std::vector<Head> heads(size_t offset, int count, int head_size) const {
    size_t tile = tile_bytes(head_size);
    auto next_tile = [&] {
      Place start = place(offset);
      require(offset < block_bytes && offset % kCacheLine == 0 && start.offset + tile <= stripe_bytes,
              "a layer's KV does not fit the cache's blocks");
      offset += tile;
      return start;
    };
    std::vector<Head> found(count);
    for (Head& head : found) {
      head.keys = next_tile();
      head.values = next_tile();
    }
    return found;
  }

  // A recurrent state is one string of bytes that runs on through a list of blocks.
  void read_state(std::span<const int> list, size_t offset, size_t size, float* to) const {
    for_each_piece(list, offset, size, [&](std::byte* piece, size_t done, size_t count) {
      std::memcpy(to + done / sizeof(float), piece, count);
    });
  }

  void write_state(std::span<const int> list, size_t offset, size_t size, const float* from) const {
    for_each_piece(list, offset, size, [&](std::byte* piece, size_t done, size_t count) {
      std::memcpy(piece, from + done / sizeof(float), count);
    });
  }

  // Calls body(piece, bytes before it, its bytes) for each contiguous piece.
  template <class Body>
  void for_each_piece(std::span<const int> list, size_t offset, size_t size, const Body& body) const {
    for (size_t done = 0; done < size;) {
      Place start = place((offset + done) % block_bytes);
      size_t count = std::min(size - done, stripe_bytes - start.offset);
      body(at(list[(offset + done) / block_bytes], start), done, count);
      done += count;
    }
  }

  const int blocks;
  const bool quantized;
  const size_t block_bytes, stripe_bytes, bytes;

 private:
  Memory memory_;
};

inline float* scales_of(std::byte* tile, size_t head_size) {
  return reinterpret_cast<float*>(tile + kBlockSize * head_size);
}

}  // namespace TOKENMILL
