#include "attention.h"

#include "attention_float32.h"
#include "attention_int16.h"

namespace TOKENMILL {
namespace {

// Query rows (tokens x heads) that pass over a span while it is hot.
constexpr int kItemRows = 96;
// Room for spans that are computed apart. When it runs out, a token's spans stay in one item.
size_t partial_bytes(int threads) { return size_t(16 + 2 * threads) << 20; }

// A stored partial is its output and then its Softmax, padded to keep the next one aligned.
constexpr int partial_floats(int head_size) { return head_size + 16; }

void merge(Softmax& total, float* output, Softmax part, const float* part_output, int head_size) {
  if (part.sum == 0) return;
  if (total.sum == 0) {
    total = part;
    std::copy_n(part_output, head_size, output);
    return;
  }
  float top = std::max(total.max, part.max);
  F32 factors = exp2(F32{total.max - top, part.max - top});
  F32 keep = splat(factors[0]), add = splat(factors[1]);
  total = {top, total.sum * keep[0] + part.sum * add[0]};
  for (int d = 0; d < head_size; d += kLanes)
    store(output + d, fma(load(output + d), keep, load(part_output + d) * add));
}

void normalize(Softmax total, const AttentionLayer& layer, int head, float* output, int head_size) {
  if (!layer.sinks.empty()) total.sum += exp2(splat(std::min(layer.sinks[head] * kLog2E - total.max, 100.f)))[0];
  float inverse = 1 / total.sum;
  for (int d = 0; d < head_size; d += kLanes) store(output + d, load(output + d) * inverse);
}

template <int R, bool kFetch>
auto kernel_for(const KvCache& cache) {
  if constexpr (kFastInt16) {
    return cache.quantized ? in_int16::attend_span<int8_t, R, kFetch> : in_int16::attend_span<int16_t, R, kFetch>;
  } else {
    return cache.quantized ? in_float32::attend_span<int8_t, R, kFetch> : in_float32::attend_span<uint16_t, R, kFetch>;
  }
}

// A row that sees ahead may need more spans than its position says.
bool ends_at_rows(const Step& step, const Chunk& chunk, bool causal) {
  auto sees_ahead = [](const Row& row) { return row.visible_end > row.position + 1; };
  return causal && std::ranges::none_of(std::span(step.rows).subspan(chunk.first_row, chunk.count), sees_ahead);
}

// A block of the prefix cache stands for every token before it. This only guides the plan: a layer compares all of
// a span's blocks, in its own table, before two sequences read them together.
int last_block_of(const Chunk& chunk, int span) { return chunk.block(0, (span + 1) * kSpan - 1); }

bool has_lower_prefix(const Chunk* a, const Chunk* b) {
  for (int span = 0; span < std::min(a->start, b->start) / kSpan; span++)
    if (last_block_of(*a, span) != last_block_of(*b, span)) return last_block_of(*a, span) < last_block_of(*b, span);
  return a->start < b->start;
}

// Chunks that share items: those of a few tokens whose contexts begin with the same span. Any other is alone.
struct PrefixGroup {
  std::vector<const Chunk*> chunks;  // The more two share, the nearer they are.
  int tokens = 0;
};

std::vector<PrefixGroup> group_by_prefix(const Step& step, int item_tokens, bool causal) {
  std::vector<PrefixGroup> groups;
  std::vector<const Chunk*> candidates;
  for (const Chunk& chunk : step.chunks) {
    bool has_prefix = chunk.start >= kSpan && last_block_of(chunk, 0) >= 0;
    if (has_prefix && chunk.count < item_tokens && ends_at_rows(step, chunk, causal)) {
      candidates.push_back(&chunk);
    } else {
      groups.push_back({.chunks = {&chunk}, .tokens = chunk.count});
    }
  }
  std::ranges::sort(candidates, has_lower_prefix);
  const Chunk* previous = nullptr;
  for (const Chunk* chunk : candidates) {
    if (!previous || last_block_of(*previous, 0) != last_block_of(*chunk, 0)) groups.emplace_back();
    groups.back().chunks.push_back(chunk);
    groups.back().tokens += chunk->count;
    previous = chunk;
  }
  return groups;
}

// Some of an item's tokens against one span, which is read once for them all.
struct Pass {
  int span, first_token, end_token;
  const Chunk* chunk;        // Whose blocks are read.
  int first_seen, end_seen;  // What any of that chunk's tokens here sees.
  int sequences = 1;
};

bool have_same_blocks(const Chunk& a, const Chunk& b, int table, int span) {
  for (int at = span * kSpan; at < (span + 1) * kSpan; at += kBlockSize)
    if (a.block(table, at) != b.block(table, at)) return false;
  return true;
}

// The passes for some rows, from left to right: over all their spans, or over `only_span` if it is not negative.
// They last until the thread's next call.
std::span<const Pass> passes_for(std::span<const int> rows, int only_span, const Step& step,
                                 const AttentionLayer& layer) {
  struct Sequence {
    Pass pass;
    int first_seen_by_all, end_seen_by_all;
  };
  static thread_local std::vector<Sequence> sequences;
  sequences.clear();
  int first_span = std::numeric_limits<int>::max(), end_span = 0;
  for (int token = 0, end; token < int(rows.size()); token = end) {
    const Row& first = step.rows[rows[token]];
    const Chunk& chunk = step.chunks[first.chunk];
    end = std::min(int(rows.size()), token + chunk.first_row + chunk.count - rows[token]);
    const Row& last = step.rows[rows[end - 1]];
    Pass pass{.span = 0,
              .first_token = token,
              .end_token = end,
              .chunk = &chunk,
              .first_seen = layer.first_seen(first.position),
              .end_seen = layer.end_seen(step, last)};
    sequences.push_back({.pass = pass,
                         .first_seen_by_all = layer.first_seen(last.position),
                         .end_seen_by_all = layer.end_seen(step, first)});
    first_span = std::min(first_span, pass.first_seen / kSpan);
    end_span = std::max(end_span, ceil_div(pass.end_seen, kSpan));
  }
  if (only_span >= 0) {
    first_span = only_span;
    end_span = only_span + 1;
  }

  static thread_local std::vector<Pass> passes;
  passes.clear();
  for (int span = first_span; span < end_span; span++) {
    int start = span * kSpan, end = start + kSpan;
    bool previous_sees_all = false;
    for (const auto& [own, first_seen_by_all, end_seen_by_all] : sequences) {
      bool sees_all = first_seen_by_all <= start && end_seen_by_all >= end;
      if (sees_all && previous_sees_all && have_same_blocks(*passes.back().chunk, *own.chunk, layer.table, span)) {
        passes.back().end_token = own.end_token;
        passes.back().sequences++;
      } else if (own.first_seen < end && own.end_seen > start) {
        passes.emplace_back(own).span = span;
      }
      previous_sees_all = sees_all;
    }
  }
  return passes;
}

// Where the passes for a row begin.
Pass first_pass(const Row& row, int only_span, const Step& step, const AttentionLayer& layer) {
  int first_seen = layer.first_seen(row.position);
  return {.span = only_span < 0 ? first_seen / kSpan : only_span,
          .first_token = 0,
          .end_token = 1,
          .chunk = &step.chunks[row.chunk],
          .first_seen = first_seen,
          .end_seen = layer.end_seen(step, row)};
}

void find_pages(const Pass& pass, const KvCache& cache, int table, const KvCache::Head& place, KvCache::Page* pages) {
  for (int b = 0; b < kSpanBlocks; b++) {
    int at = std::clamp(pass.span * kSpan + b * kBlockSize, pass.first_seen, pass.end_seen - 1);
    pages[b] = cache.page(pass.chunk->block(table, at), place);
  }
}

// The queries of some rows for one KV head, by row and then by head. They last until the thread's next call.
std::span<Query> queries_for(std::span<const int> rows, int kv_head, const Step& step, const AttentionLayer& layer,
                             const Buffer& qkv) {
  int group = layer.query_heads / layer.kv_heads, size = layer.head_size;
  static thread_local std::vector<Query> queries;
  static thread_local std::vector<int16_t> rounded;
  queries.clear();
  rounded.resize(std::max(rounded.size(), rows.size() * group * size));
  for (int row : rows)
    for (int head = kv_head * group; head < (kv_head + 1) * group; head++) {
      const float* values = qkv.row(row) + head * size;
      int16_t* own = rounded.data() + queries.size() * size;
      float scale = kFastInt16 ? quantize_query(values, size, own) : 1;
      queries.push_back({.values = values,
                         .rounded = own,
                         .scale = layer.scale * kLog2E * scale,
                         .first_seen = layer.first_seen(step.rows[row].position),
                         .end_seen = layer.end_seen(step, step.rows[row]),
                         .row = row,
                         .head = head});
    }
  return queries;
}

}  // namespace

Attention::Attention(int max_tokens, int query_heads, int kv_heads, int head_size, int threads)
    : query_heads_(query_heads),
      kv_heads_(kv_heads),
      head_size_(head_size),
      merged_(max_tokens, query_heads * head_size, false),
      partials_(allocate(partial_bytes(threads))) {}

void Attention::plan(const Step& step, int threads, bool causal) {
  int item_tokens = std::max(1, kItemRows / (query_heads_ / kv_heads_)), whole_items = 0;
  std::vector<PrefixGroup> groups = group_by_prefix(step, item_tokens, causal);
  auto whole_items_of = [&](const PrefixGroup& group) { return ceil_div(group.tokens, item_tokens) * kv_heads_; };
  for (const PrefixGroup& group : groups) whole_items += whole_items_of(group);
  int room = int(partial_bytes(threads) / sizeof(float) / partial_floats(head_size_)), used = 0;

  items_.clear();
  rows_.clear();
  first_partial_.assign(step.rows.size(), -1);
  for (const PrefixGroup& group : groups) {
    // With several items for each thread the load evens out by itself. Items of many sequences outlast the others,
    // so they must be that many themselves.
    bool too_few = threads > 1 && (group.chunks.size() > 1 ? whole_items_of(group) : whole_items) < 8 * threads;
    int64_t partials = 0;
    for (const Chunk* chunk : group.chunks)
      partials += int64_t(chunk->count) * query_heads_ * ceil_div(chunk->end(), kSpan);
    const Chunk& leader = *group.chunks.front();
    bool split = too_few && leader.end() > kSpan && ends_at_rows(step, leader, causal) && used + partials <= room;

    int first = int(rows_.size());
    for (const Chunk* chunk : group.chunks)
      for (int row = chunk->first_row; row < chunk->first_row + chunk->count; row++) {
        rows_.push_back(row);
        if (!split) continue;
        first_partial_[row] = used;
        used += query_heads_ * ceil_div(chunk->end(), kSpan);
      }
    // With its spans together, a group fills the threads by giving each item fewer tokens.
    int stride = too_few && !split ? std::clamp(group.tokens * kv_heads_ / (2 * threads), 1, item_tokens) : item_tokens;
    // With items to spare, larger ones read the cache half as often.
    if (whole_items_of(group) >= 16 * threads) stride *= 2;
    for (int head = 0; head < kv_heads_; head++)
      for (int t = 0; t < group.tokens; t += stride) {
        Item item{.first = first + t, .tokens = std::min(stride, group.tokens - t), .kv_head = head, .span = -1};
        if (!split) {
          items_.push_back(item);
          continue;
        }
        int last_position = 0;
        for (int row : rows_of(item)) last_position = std::max(last_position, step.rows[row].position);
        for (item.span = 0; item.span <= last_position / kSpan; item.span++) items_.push_back(item);
      }
  }
  // Merging this many takes longer than a stage costs.
  many_partials_ = used >= 128;
}

int64_t Attention::tokens_not_reread(const Step& step, const AttentionLayer& layer) const {
  int64_t tokens = 0;
  for (const Item& item : items_) {
    if (item.kv_head > 0) continue;
    for (const Pass& pass : passes_for(rows_of(item), item.span, step, layer)) tokens += (pass.sequences - 1) * kSpan;
  }
  return tokens;
}

float* Attention::partial(int row, int head, int span) const {
  size_t index = first_partial_[row] + span * query_heads_ + head;
  return reinterpret_cast<float*>(partials_.get()) + index * partial_floats(head_size_);
}

void Attention::attend(const Item& item, const Item& next, const Step& step, const KvCache& cache,
                       const AttentionLayer& layer, const Buffer& qkv) {
  std::span<const Pass> passes = passes_for(rows_of(item), item.span, step, layer);
  if (passes.empty()) return;
  std::span<Query> queries = queries_for(rows_of(item), item.kv_head, step, layer, qkv);
  auto output_of = [&](const Query& query) { return merged_.row(query.row) + query.head * head_size_; };
  int group = query_heads_ / kv_heads_;
  bool whole = item.span < 0;
  const KvCache::Head place = layer.places[item.kv_head];

  Span span;
  span.head_size = head_size_;
  KvCache::Page* next_pages = span.pages + kSpanBlocks;
  find_pages(passes.front(), cache, layer.table, place, next_pages);
  for (size_t index = 0; index < passes.size(); index++) {
    const Pass& pass = passes[index];
    std::copy_n(next_pages, kSpanBlocks, span.pages);
    if (index + 1 < passes.size()) {
      find_pages(passes[index + 1], cache, layer.table, place, next_pages);
    } else {
      Pass following = first_pass(step.rows[rows_[next.first]], next.span, step, layer);
      find_pages(following, cache, layer.table, layer.places[next.kv_head], next_pages);
    }
    auto within_span = [&](int position) { return std::clamp(position - pass.span * kSpan, 0, kSpan); };
    if (kFastInt16)
      in_int16::load_scales(span, within_span(pass.first_seen), within_span(pass.end_seen), cache.quantized);

    int rows = (pass.end_token - pass.first_token) * group;
    bool fetched = false;
    for (int done = 0, count, tiles = ceil_div(rows, kAttentionRows); done < rows; done += count, tiles--) {
      count = ceil_div(rows - done, tiles);
      Query* tile = &queries[pass.first_token * group + done];
      int begin[kAttentionRows], end[kAttentionRows];
      for (int r = 0; r < count; r++) {
        begin[r] = within_span(tile[r].first_seen);
        end[r] = within_span(tile[r].end_seen);
      }
      Softmax parts[kAttentionRows];
      alignas(kCacheLine) float outputs[kAttentionRows][kMaxHeadSize];
      // No row of this tile sees the span, so none merges it.
      if (end[count - 1] == 0 || begin[0] == kSpan) continue;
      with_constant<kAttentionRows>(count, [&]<int R>() {
        auto kernel = fetched ? kernel_for<R, false>(cache) : kernel_for<R, true>(cache);
        kernel(span, tile, begin, end, parts, outputs);
      });
      fetched = true;
      for (int r = 0; r < count; r++) {
        if (whole) {
          merge(tile[r].total, output_of(tile[r]), parts[r], outputs[r], head_size_);
        } else {
          float* to = partial(tile[r].row, tile[r].head, pass.span);
          store(std::copy_n(outputs[r], head_size_, to), parts[r]);
        }
      }
    }
  }
  if (whole)
    for (const Query& query : queries) normalize(query.total, layer, query.head, output_of(query), head_size_);
}

void Attention::run(Pool& pool, const Step& step, const KvCache& cache, const AttentionLayer& layer, const Buffer& qkv,
                    Buffer& out) {
  out.rows = qkv.rows;
  int items = int(items_.size());
  pool.for_each(items, [&](int item, int) {
    attend(items_[item], items_[std::min(item + 1, items - 1)], step, cache, layer, qkv);
  });
  if (!many_partials_)
    return for_each_row(pool, out.rows, [&](int row, int) { finish(row, 0, query_heads_, step, layer, out); });
  // Two heads always make whole groups.
  int pairs = ceil_div(query_heads_, 2);
  pool.for_each(out.rows * pairs, [&](int item, int) {
    finish(item / pairs, item % pairs * 2, std::min(item % pairs * 2 + 2, query_heads_), step, layer, out);
  });
}

void Attention::finish(int row, int first_head, int end_head, const Step& step, const AttentionLayer& layer,
                       Buffer& out) {
  for (int head = first_head; first_partial_[row] >= 0 && head < end_head; head++) {
    Softmax total;
    float* output = merged_.row(row) + head * head_size_;
    int position = step.rows[row].position;
    for (int span = layer.first_seen(position) / kSpan; span <= position / kSpan; span++) {
      const float* part = partial(row, head, span);
      merge(total, output, {part[head_size_], part[head_size_ + 1]}, part, head_size_);
    }
    normalize(total, layer, head, output, head_size_);
  }
  int first = first_head * head_size_ / kGroup, end = ceil_div(end_head * head_size_, kGroup);
  out.put(row, first, end - first, merged_.row(row) + first * kGroup);
}

}  // namespace TOKENMILL
