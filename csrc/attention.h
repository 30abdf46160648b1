// Attention over the paged cache.
#pragma once
#include <optional>

#include "kv_cache.h"
#include "rows.h"
#include "simd/int16.h"

namespace TOKENMILL {

constexpr int kMaxHeadSize = 512;

struct AttentionLayer {
  int table;      // Which of a sequence's tables has its blocks.
  size_t offset;  // Where in each of those its KV starts.
  int query_heads, kv_heads, head_size;
  int window;  // 0 sees the whole context.
  float scale;
  std::optional<Norm> query_norm, key_norm, value_norm;
  std::vector<float> sinks;   // For each head, a score that takes a share of the softmax and adds nothing. Or empty.
  bool causal;                // If not, a token sees the whole of its chunk.
  bool bidirectional_images;  // Whether an image's token also sees the rest of its image.
  bool stores_kv;
  bool k_equals_v;  // Whether its values are its keys, before those are normed and rotated.
  bool logit_rows_only;
  std::vector<KvCache::Head> places = {};  // For each KV head. The program fills them in.

  int end_seen(const Step& step, const Row& row) const {
    if (!causal) return step.chunks[row.chunk].end();
    return bidirectional_images ? row.visible_end : row.position + 1;
  }
  int first_seen(int position) const { return window ? std::max(0, position + 1 - window) : 0; }
};

// Rotates the queries in place. Keys and values follow them in each row, if the layer stores any.
void rope_and_store(Pool& pool, const Step& step, const KvCache& cache, const AttentionLayer& layer,
                    const Buffer& angles, Buffer& qkv);

// Reads the cache in spans fixed by absolute position. Each gives its own (max, sum, output), and they are
// merged from left to right, so a row's bits do not depend on chunking or on which thread took a span.
// Sequences with the same blocks in a span read it together.
class Attention {
 public:
  Attention(int max_tokens, int query_heads, int kv_heads, int head_size, int threads);

  // Divides the step into items, once for all layers of these sizes.
  void plan(const Step& step, int threads, bool causal);
  void run(Pool& pool, const Step& step, const KvCache& cache, const AttentionLayer& layer, const Buffer& qkv,
           Buffer& out);
  // How many tokens of context the planned step need not read, since other sequences read the same blocks.
  int64_t tokens_not_reread(const Step& step, const AttentionLayer& layer) const;

 private:
  // Some of `rows_` against one KV head: all their spans, or just `span` if it is not negative.
  struct Item {
    int first, tokens, kv_head, span;
  };

  // It ends by prefetching for `next`, which the same thread will most likely take.
  void attend(const Item& item, const Item& next, const Step& step, const KvCache& cache, const AttentionLayer& layer,
              const Buffer& qkv);
  void finish(int row, int first_head, int end_head, const Step& step, const AttentionLayer& layer, Buffer& out);
  float* partial(int row, int head, int span) const;
  std::span<const int> rows_of(const Item& item) const { return std::span(rows_).subspan(item.first, item.tokens); }

  int query_heads_, kv_heads_, head_size_;
  Buffer merged_;
  Memory partials_;
  bool many_partials_ = false;
  std::vector<Item> items_;
  std::vector<int> rows_;           // The step's, with sequences that share a prefix together.
  std::vector<int> first_partial_;  // For each row; negative unless its spans are separate items.
};

}  // namespace TOKENMILL
