#include "attention.h"

namespace TOKENMILL {
namespace {

// Long enough to hide the merge, short enough that a few thousand tokens fill many threads.
constexpr int kSpan = 256, kSpanBlocks = kSpan / kBlockSize;
// Query rows (tokens x heads) that pass over a span while it is hot.
constexpr int kItemRows = 96;
// Room for spans that are computed apart. When it runs out, a token's spans stay in one item.
constexpr size_t kPartialBytes = 16 << 20;
constexpr int kTileColumns = kAttentionVectors * kLanes;

// Unnormalized softmax-weighted values. Scores are in units of log 2.
struct Softmax {
  float max = -kInfinity, sum = 0;
};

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
  F32 keep = exp2(splat(total.max - top)), add = exp2(splat(part.max - top));
  total = {top, total.sum * keep[0] + part.sum * add[0]};
  for (int d = 0; d < head_size; d += kLanes)
    store(output + d, fma(load(output + d), keep, load(part_output + d) * add));
}

void normalize(Softmax total, float* output, int head_size) {
  float inverse = 1 / total.sum;
  for (int d = 0; d < head_size; d += kLanes) store(output + d, load(output + d) * inverse);
}

// The pages of one span, and of the next one for prefetching. Past the end, the last page repeats.
struct Span {
  const uint16_t* pages[2 * kSpanBlocks];
  int head_size;
};

// Scores for kTileColumns keys from `first` on. The first tile to visit a span fetches its values.
template <int R, bool kFetch>
void score(const Span& span, int first, const float* const* queries, float (*scores)[kSpan]) {
  const uint16_t* keys[kAttentionVectors];
  UNROLL for (int v = 0; v < kAttentionVectors; v++) {
    int token = first + v * kLanes;
    keys[v] = span.pages[token / kBlockSize] + token % kBlockSize;
  }
  F32 sum[R][kAttentionVectors] = {};
  for (int d = 0, size = span.head_size; d < size; d++) {
    F32 key[kAttentionVectors];
    UNROLL for (int v = 0; v < kAttentionVectors; v++) {
      key[v] = load_half(keys[v] + d * kBlockSize);
      if (kFetch && v * kLanes % kBlockSize == 0) __builtin_prefetch(keys[v] + (size + d) * kBlockSize);
    }
    UNROLL for (int r = 0; r < R; r++) {
      F32 query = splat(queries[r][d]);
      UNROLL for (int v = 0; v < kAttentionVectors; v++) sum[r][v] = fma(query, key[v], sum[r][v]);
    }
  }
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < kAttentionVectors; v++) store(scores[r] + first + v * kLanes, sum[r][v]);
  }
}

// Turns scores[from, to) into weights. Those outside [begin, end) become exact zeros, which change no sum.
Softmax soften(float* scores, int from, int to, int begin, int end, float scale) {
  if (begin >= end) {
    std::fill(scores + from, scores + to, 0.f);
    return {};
  }
  std::fill(scores + from, scores + begin, -kInfinity);
  std::fill(scores + end, scores + to, -kInfinity);
  F32 top = splat(-kInfinity), sum{};
  for (int i = from; i < to; i += kLanes) top = max(top, load(scores + i));
  float highest = reduce_max(top);
  for (int i = from; i < to; i += kLanes) {
    F32 weight = exp2((load(scores + i) - highest) * scale);
    store(scores + i, weight);
    sum += weight;
  }
  return {highest * scale, reduce_sum(sum)};
}

// V vectors of output from dimension `d` on. The first tile to visit a span fetches the next span's keys.
template <int R, int V, bool kFetch>
void mix(const Span& span, int begin, int end, int d, const float (*weights)[kSpan], float (*out)[kMaxHeadSize]) {
  F32 sum[R][V] = {};
  for (int token = begin, size = span.head_size; token < end;) {
    int block = token / kBlockSize, offset = token % kBlockSize * size + d;
    const uint16_t *values = span.pages[block] + kBlockSize * size, *next = span.pages[block + kSpanBlocks];
    for (int stop = std::min(end, (block + 1) * kBlockSize); token < stop; token++, offset += size) {
      F32 value[V];
      UNROLL for (int v = 0; v < V; v++) {
        value[v] = load_half(values + offset + v * kLanes);
        if (kFetch && v * kLanes * 2 % kCacheLine == 0) __builtin_prefetch(next + offset + v * kLanes);
      }
      UNROLL for (int r = 0; r < R; r++) {
        F32 weight = splat(weights[r][token]);
        UNROLL for (int v = 0; v < V; v++) sum[r][v] = fma(weight, value[v], sum[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < R; r++) { UNROLL for (int v = 0; v < V; v++) store(out[r] + d + v * kLanes, sum[r][v]); }
}

// R query rows, in order of position, against one span. Row r sees the span's tokens [begin[r], end[r]).
template <int R, bool kFetch>
[[gnu::noinline]] void attend_span(const Span& span, const float* const* queries, const int* begin, const int* end,
                                   float scale, Softmax* softmax, float (*out)[kMaxHeadSize]) {
  alignas(kCacheLine) float scores[R][kSpan];
  int from = begin[0] / kTileColumns * kTileColumns, to = round_up(end[R - 1], kTileColumns);
  for (int first = from; first < to; first += kTileColumns) score<R, kFetch>(span, first, queries, scores);
  for (int r = 0; r < R; r++) softmax[r] = soften(scores[r], from, to, begin[r], end[r], scale);
  int d = 0;
  for (; d + kTileColumns <= span.head_size; d += kTileColumns)
    mix<R, kAttentionVectors, kFetch>(span, begin[0], end[R - 1], d, scores, out);
  for (; d < span.head_size; d += kLanes) mix<R, 1, kFetch>(span, begin[0], end[R - 1], d, scores, out);
}

void rotate(float* head, const float* angles, int half) {
  for (int i = 0; i < half; i++) {
    float a = head[i], b = head[half + i], cosine = angles[i], sine = angles[half + i];
    head[i] = a * cosine - b * sine;
    head[half + i] = b * cosine + a * sine;
  }
}

// Saturates, because an infinity in the cache would turn a masked zero weight into NaN.
void to_halves(const float* from, uint16_t* to, int count) {
  for (int i = 0; i < count; i += kLanes) store_half(to + i, clamp(load(from + i), -kMaxHalf, kMaxHalf));
}

}  // namespace

void rope_and_store(Pool& pool, const Step& step, const KvCache& cache, const AttentionLayer& layer,
                    const Buffer& angles, Buffer& qkv) {
  int size = cache.head_size;
  for_each_row(pool, qkv.rows, [&](int row, int) {
    float *queries = qkv.row(row), *keys = queries + layer.query_heads * size, *values = keys + cache.heads * size;
    for (float* head = queries; head < values; head += size) {
      if (auto& norm = head < keys ? layer.query_norm : layer.key_norm) norm->apply(head, head);
      rotate(head, angles.row(row), size / 2);
    }
    auto [token, position, chunk] = step.rows[row];
    int block = step.chunks[chunk].blocks[position / kBlockSize], slot = position % kBlockSize;
    for (int head = 0; head < cache.heads; head++) {
      uint16_t *page = cache.page(block, layer.layer, head), key[kMaxHeadSize];
      to_halves(keys + head * size, key, size);
      for (int d = 0; d < size; d++) page[d * kBlockSize + slot] = key[d];
      to_halves(values + head * size, page + cache.values_offset() + slot * size, size);
    }
  });
}

Attention::Attention(int max_tokens, int query_heads, int head_size)
    : query_heads_(query_heads),
      head_size_(head_size),
      merged_(max_tokens, query_heads * head_size, false),
      partials_(allocate(kPartialBytes)) {}

void Attention::plan(const Step& step, int kv_heads, int threads) {
  int item_tokens = std::max(1, kItemRows / (query_heads_ / kv_heads)), whole_items = 0;
  for (const Chunk& chunk : step.chunks) whole_items += ceil_div(chunk.count, item_tokens) * kv_heads;
  // With several items for each thread the load evens out by itself.
  bool too_few = threads > 1 && whole_items < 8 * threads;
  int room = int(kPartialBytes / sizeof(float) / partial_floats(head_size_)), used = 0;

  items_.clear();
  first_partial_.assign(step.rows.size(), -1);
  for (const Chunk& chunk : step.chunks) {
    int spans = ceil_div(chunk.start + chunk.count, kSpan);
    bool split = too_few && spans > 1 && used + int64_t(chunk.count) * query_heads_ * spans <= room;
    for (int t = 0; split && t < chunk.count; t++, used += query_heads_ * spans)
      first_partial_[chunk.first_row + t] = used;
    for (int head = 0; head < kv_heads; head++)
      for (int t = 0; t < chunk.count; t += item_tokens) {
        int tokens = std::min(item_tokens, chunk.count - t);
        int end = split ? ceil_div(chunk.start + t + tokens, kSpan) : 0;
        for (int span = split ? 0 : -1; span < end; span++) items_.push_back({chunk.first_row + t, tokens, head, span});
      }
  }
}

float* Attention::partial(int row, int head, int span) const {
  size_t index = first_partial_[row] + span * query_heads_ + head;
  return reinterpret_cast<float*>(partials_.get()) + index * partial_floats(head_size_);
}

void Attention::attend(const Item& item, const Step& step, const KvCache& cache, const AttentionLayer& layer,
                       const Buffer& qkv) {
  const Row& first = step.rows[item.first_row];
  const std::vector<int>& blocks = step.chunks[first.chunk].blocks;
  int group = query_heads_ / cache.heads, rows = item.tokens * group, length = first.position + item.tokens;
  auto window_start = [&](int position) { return layer.window ? std::max(0, position + 1 - layer.window) : 0; };
  auto row_of = [&](int r) { return item.first_row + r / group; };
  auto head_of = [&](int r) { return item.kv_head * group + r % group; };
  auto output_of = [&](int r) { return merged_.row(row_of(r)) + head_of(r) * head_size_; };

  bool whole = item.span < 0;
  int first_span = whole ? window_start(first.position) / kSpan : item.span;
  int end_span = whole ? ceil_div(length, kSpan) : item.span + 1;
  static thread_local std::vector<Softmax> totals;
  totals.assign(rows, {});

  for (int index = first_span; index < end_span; index++) {
    Span span;
    span.head_size = head_size_;
    for (int b = 0; b < 2 * kSpanBlocks; b++) {
      int block = std::min(index * kSpanBlocks + b, (length - 1) / kBlockSize);
      span.pages[b] = cache.page(blocks[block], layer.layer, item.kv_head);
    }
    for (int done = 0, tiles = ceil_div(rows, kAttentionRows); done < rows; tiles--) {
      int count = ceil_div(rows - done, tiles), begin[kAttentionRows], end[kAttentionRows];
      const float* queries[kAttentionRows];
      for (int r = 0; r < count; r++) {
        int position = step.rows[row_of(done + r)].position;
        begin[r] = std::clamp(window_start(position) - index * kSpan, 0, kSpan);
        end[r] = std::clamp(position + 1 - index * kSpan, 0, kSpan);
        queries[r] = qkv.row(row_of(done + r)) + head_of(done + r) * head_size_;
      }
      Softmax parts[kAttentionRows];
      alignas(kCacheLine) float outputs[kAttentionRows][kMaxHeadSize];
      with_constant<kAttentionRows>(count, [&]<int R>() {
        auto kernel = done == 0 ? attend_span<R, true> : attend_span<R, false>;
        kernel(span, queries, begin, end, layer.scale * kLog2E, parts, outputs);
      });
      for (int r = 0; r < count; r++, done++) {
        if (whole) {
          merge(totals[done], output_of(done), parts[r], outputs[r], head_size_);
        } else {
          float* to = partial(row_of(done), head_of(done), index);
          store(std::copy_n(outputs[r], head_size_, to), parts[r]);
        }
      }
    }
  }
  for (int r = 0; whole && r < rows; r++) normalize(totals[r], output_of(r), head_size_);
}

void Attention::run(Pool& pool, const Step& step, const KvCache& cache, const AttentionLayer& layer, const Buffer& qkv,
                    Buffer& out) {
  out.rows = qkv.rows;
  pool.for_each(int(items_.size()), [&](int item, int) { attend(items_[item], step, cache, layer, qkv); });
  for_each_row(pool, out.rows, [&](int row, int) {
    for (int head = 0; first_partial_[row] >= 0 && head < query_heads_; head++) {
      Softmax total;
      float* output = merged_.row(row) + head * head_size_;
      for (int span = 0; span <= step.rows[row].position / kSpan; span++) {
        const float* part = partial(row, head, span);
        merge(total, output, {part[head_size_], part[head_size_ + 1]}, part, head_size_);
      }
      normalize(total, output, head_size_);
    }
    out.put(row, 0, out.groups, merged_.row(row));
  });
}

}  // namespace TOKENMILL
