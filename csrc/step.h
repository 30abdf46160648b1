// What one step computes.
#pragma once
#include <array>
#include <span>
#include <vector>

#include "kv_cache.h"
#include "pool.h"
#include "sampler.h"
#include "simd.h"

namespace TOKENMILL {

constexpr int kPassedSlots = 2;

// Where a chunk's recurrent state comes from and goes. With no blocks at all, it starts from zeros and is not kept.
struct StateBlocks {
  std::vector<int> read, write;
  std::vector<std::pair<int, std::vector<int>>> snapshots;  // A position, and blocks for the state before it.

  // Whether it reads the request's own state, rather than a snapshot or nothing.
  bool continues() const { return read == write; }
};

// Consecutive tokens of one sequence.
struct Chunk {
  int first_row, start, count, tables;
  std::vector<int> blocks;  // Each table's first block, then each one's second. Negative once behind a window.
  StateBlocks state = {};
  int drafted = 0;   // Its last tokens, which the next chunk may take back.
  int replayed = 0;  // Drafts of the chunk before that were accepted. They end at `start`.

  int end() const { return start + count; }
  int row_of(int position) const { return first_row + position - start; }
  int block(int table, int position) const { return blocks[position / kBlockSize * tables + table]; }
};

struct Row {
  int token, position, chunk;
  int visible_end;                   // Where its context ends, if images are bidirectional.
  std::array<int, 3> rope_position;  // Its time, row and column under M-RoPE.
};

// Embeddings that replace those of some rows' tokens.
struct Given {
  int first_row;
  int width;  // With 0, that of the tensor which reads them.
  std::vector<float> values;
};

struct Step {
  std::vector<Chunk> chunks;
  std::vector<Row> rows;
  std::vector<Given> given;
  std::vector<int> logit_rows;
  std::vector<SampleRequest> requests;            // One for each logit row.
  std::vector<std::span<const float>> looked_up;  // For each table that the caller keeps: [row][column].
  std::span<float> passed;                        // Between stages: [slot][row][column], read and then overwritten.
};

// Calls body(row, thread). A few rows stay on one thread, since sharing them costs more than it saves.
template <class Body>
void for_each_row(Pool& pool, int rows, const Body& body) {
  constexpr int kRowsAnItem = 4, kFewRows = 32;
  int item_rows = rows < kFewRows ? kRowsAnItem : std::clamp(rows / pool.threads(), 1, kRowsAnItem);
  pool.for_each(ceil_div(rows, item_rows), [&](int item, int thread) {
    for (int row = item * item_rows; row < rows && row < (item + 1) * item_rows; row++) body(row, thread);
  });
}

}  // namespace TOKENMILL
