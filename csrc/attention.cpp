#include "attention.h"

#include <bit>

namespace TOKENMILL {
namespace {

// Long enough to hide the merge, short enough that a few thousand tokens fill many threads.
constexpr int kSpan = 256, kSpanBlocks = kSpan / kBlockSize;
// Query rows (tokens x heads) that pass over a span while it is hot.
constexpr int kItemRows = 96;
// Room for spans that are computed apart. When it runs out, a token's spans stay in one item.
size_t partial_bytes(int threads) { return size_t(16 + 2 * threads) << 20; }

// A tile with fewer rows is made wider, so that it still has enough sums to keep the multipliers busy.
constexpr int tile_vectors(int rows) {
  return std::bit_floor(unsigned(std::min(8, kAttentionRows * kAttentionVectors / rows)));
}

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

void normalize(Softmax total, const AttentionLayer& layer, int head, float* output, int head_size) {
  if (!layer.sinks.empty()) total.sum += exp2(splat(std::min(layer.sinks[head] * kLog2E - total.max, 100.f)))[0];
  float inverse = 1 / total.sum;
  for (int d = 0; d < head_size; d += kLanes) store(output + d, load(output + d) * inverse);
}

// The pages of one span, and of the next one for prefetching. Outside what the rows see, the nearest page repeats.
struct Span {
  KvCache::Page pages[2 * kSpanBlocks];
  int head_size;
};

F32 load_cached(const uint16_t* from) { return load_half(from); }
F32 load_cached(const int8_t* from) { return load_bytes(from); }

template <class Element>
constexpr bool kScaled = sizeof(Element) == 1;

// The scales of the vector of tokens from `token` on.
F32 load_scales(std::byte* tile, int head_size, unsigned token) {
  return load(scales_of(tile, head_size) + token % kBlockSize);
}

// sum[r][v] += scalar(r) x vector(v). Whichever operands are fewer stay in registers.
template <int R, int V, class Scalar, class Vector>
[[gnu::always_inline]] inline void add_outer_product(F32 (&sum)[R][V], Scalar scalar, Vector vector) {
  F32 held[std::min(R, V)];
  if constexpr (R < V) {
    UNROLL for (int r = 0; r < R; r++) held[r] = splat(scalar(r));
    UNROLL for (int v = 0; v < V; v++) {
      F32 operand = vector(v);
      UNROLL for (int r = 0; r < R; r++) sum[r][v] = fma(held[r], operand, sum[r][v]);
    }
  } else {
    UNROLL for (int v = 0; v < V; v++) held[v] = vector(v);
    UNROLL for (int r = 0; r < R; r++) {
      F32 operand = splat(scalar(r));
      UNROLL for (int v = 0; v < V; v++) sum[r][v] = fma(operand, held[v], sum[r][v]);
    }
  }
}

// Scores for V vectors of keys from `first` on. The first tile to visit a span fetches its values.
template <class Element, int R, int V, bool kFetch>
void score(const Span& span, unsigned first, const float* const* queries, float (*scores)[kSpan]) {
  constexpr int kPages = ceil_div(V * kLanes, kBlockSize);
  const KvCache::Page* pages = span.pages + first / kBlockSize;
  const Element* keys[kPages];
  UNROLL for (int p = 0; p < kPages; p++) keys[p] = reinterpret_cast<const Element*>(pages[p].keys);
  F32 sum[R][V] = {};
  for (size_t d = 0, size = span.head_size; d < size; d++) {
    UNROLL for (int p = 0; kFetch && p < kPages; p++)
        __builtin_prefetch(pages[p].values + d * kBlockSize * sizeof(Element));
    add_outer_product(
        sum, [&](int r) { return queries[r][d]; },
        [&](int v) { return load_cached(keys[v * kLanes / kBlockSize] + d * kBlockSize + v * kLanes % kBlockSize); });
  }
  UNROLL for (int v = 0; v < V; v++) {
    F32 scales =
        kScaled<Element> ? load_scales(pages[v * kLanes / kBlockSize].keys, span.head_size, v * kLanes) : splat(1.f);
    UNROLL for (int r = 0; r < R; r++) store(scores[r] + first + v * kLanes, sum[r][v] * scales);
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
  F32 top[kAttentionVectors], sum{};
  UNROLL for (F32& each : top) each = splat(-kInfinity);
  for (int i = from; i < to; i += kAttentionVectors * kLanes)
    UNROLL for (int v = 0; v < kAttentionVectors; v++) top[v] = max(top[v], load(scores + i + v * kLanes));
  UNROLL for (F32 each : top) top[0] = max(top[0], each);
  float highest = reduce_max(top[0]);
  for (int i = from; i < to; i += kLanes) {
    F32 weight = exp2((load(scores + i) - highest) * scale);
    store(scores + i, weight);
    sum += weight;
  }
  return {highest * scale, reduce_sum(sum)};
}

// V vectors of output from dimension `d` on. The first tile to visit a span fetches the next span's keys.
template <class Element, int R, int V, bool kFetch>
void mix(const Span& span, unsigned begin, unsigned end, int d, const float (*weights)[kSpan],
         float (*out)[kMaxHeadSize]) {
  F32 sum[R][V] = {};
  for (size_t token = begin, size = span.head_size; token < end;) {
    size_t block = token / kBlockSize, slot = token % kBlockSize;
    auto* values = reinterpret_cast<const Element*>(span.pages[block].values) + slot * size + d;
    // Each pass over the span takes its own part of every page, in order.
    auto* next = reinterpret_cast<const Element*>(span.pages[block + kSpanBlocks].keys) + d * kBlockSize;
    for (size_t stop = std::min<size_t>(end, (block + 1) * kBlockSize); token < stop; token++, values += size) {
      UNROLL for (int i = 0; kFetch && i < V * kLanes; i += kCacheLine / sizeof(Element)) __builtin_prefetch(next + i);
      next += V * kLanes;
      add_outer_product(
          sum, [&](int r) { return weights[r][token]; }, [&](int v) { return load_cached(values + v * kLanes); });
    }
  }
  UNROLL for (int r = 0; r < R; r++) { UNROLL for (int v = 0; v < V; v++) store(out[r] + d + v * kLanes, sum[r][v]); }
}

// Covers [at, end) with calls of body<V>(at), at the widest V that fits, down to `Least` vectors.
template <int V, int Least, class Body>
[[gnu::always_inline]] inline void cover(int at, int end, const Body& body) {
  for (; at + V * kLanes <= end; at += V * kLanes) body.template operator()<V>(at);
  if constexpr (V > Least) cover<V / 2, Least>(at, end, body);
}

// R query rows, in order of position, against one span. Row r sees the span's tokens [begin[r], end[r]).
template <class Element, int R, bool kFetch>
[[gnu::noinline]] void attend_span(const Span& span, const float* const* queries, const int* begin, const int* end,
                                   float scale, Softmax* softmax, float (*out)[kMaxHeadSize]) {
  alignas(kCacheLine) float scores[R][kSpan];
  constexpr int kColumns = kAttentionVectors * kLanes;
  static_assert(kColumns % kBlockSize == 0, "a tile of scores starts at a page");
  int from = begin[0] / kColumns * kColumns, to = round_up(end[R - 1], kColumns);
  cover<tile_vectors(R), kAttentionVectors>(
      from, to, [&]<int V>(int first) { score<Element, R, V, kFetch>(span, first, queries, scores); });
  for (int r = 0; r < R; r++) softmax[r] = soften(scores[r], from, to, begin[r], end[r], scale);
  for (int at = from; kScaled<Element> && at < to; at += kLanes) {
    F32 scales = load_scales(span.pages[at / kBlockSize].values, span.head_size, at);
    UNROLL for (int r = 0; r < R; r++) store(scores[r] + at, load(scores[r] + at) * scales);
  }
  cover<tile_vectors(R), 1>(
      0, span.head_size, [&]<int V>(int d) { mix<Element, R, V, kFetch>(span, begin[0], end[R - 1], d, scores, out); });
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
  for (const Chunk& chunk : step.chunks) whole_items += ceil_div(chunk.count, item_tokens) * kv_heads_;
  // With several items for each thread the load evens out by itself.
  bool too_few = threads > 1 && whole_items < 8 * threads;
  int room = int(partial_bytes(threads) / sizeof(float) / partial_floats(head_size_)), used = 0;

  items_.clear();
  first_partial_.assign(step.rows.size(), -1);
  for (const Chunk& chunk : step.chunks) {
    int spans = ceil_div(chunk.start + chunk.count, kSpan);
    // A row that sees ahead may need more spans than its position says.
    auto sees_ahead = [](const Row& row) { return row.visible_end > row.position + 1; };
    bool ends_at_rows =
        causal && std::ranges::none_of(std::span(step.rows).subspan(chunk.first_row, chunk.count), sees_ahead);
    bool split = ends_at_rows && too_few && spans > 1 && used + int64_t(chunk.count) * query_heads_ * spans <= room;
    for (int t = 0; split && t < chunk.count; t++, used += query_heads_ * spans)
      first_partial_[chunk.first_row + t] = used;
    // With its spans together, a chunk fills the threads by giving each item fewer tokens.
    int stride = too_few && !split ? std::clamp(chunk.count * kv_heads_ / (2 * threads), 1, item_tokens) : item_tokens;
    for (int head = 0; head < kv_heads_; head++)
      for (int t = 0; t < chunk.count; t += stride) {
        int tokens = std::min(stride, chunk.count - t);
        int end = split ? ceil_div(chunk.start + t + tokens, kSpan) : 0;
        for (int span = split ? 0 : -1; span < end; span++) items_.push_back({chunk.first_row + t, tokens, head, span});
      }
  }
  // Merging this many takes longer than a stage costs.
  many_partials_ = used >= 128;
}

float* Attention::partial(int row, int head, int span) const {
  size_t index = first_partial_[row] + span * query_heads_ + head;
  return reinterpret_cast<float*>(partials_.get()) + index * partial_floats(head_size_);
}

void Attention::attend(const Item& item, const Step& step, const KvCache& cache, const AttentionLayer& layer,
                       const Buffer& qkv) {
  const Row& first = step.rows[item.first_row];
  const Chunk& chunk = step.chunks[first.chunk];
  int group = query_heads_ / kv_heads_, rows = item.tokens * group;
  int length = layer.end_seen(step, step.rows[item.first_row + item.tokens - 1]);
  auto row_of = [&](int r) { return item.first_row + r / group; };
  auto head_of = [&](int r) { return item.kv_head * group + r % group; };
  auto output_of = [&](int r) { return merged_.row(row_of(r)) + head_of(r) * head_size_; };

  bool whole = item.span < 0;
  int first_span = whole ? layer.first_seen(first.position) / kSpan : item.span;
  int end_span = whole ? ceil_div(length, kSpan) : item.span + 1;
  if (end_span * kSpan <= layer.first_seen(first.position)) return;
  static thread_local std::vector<Softmax> totals;
  totals.assign(rows, {});
  const KvCache::Head place = layer.places[item.kv_head];

  for (int index = first_span; index < end_span; index++) {
    Span span;
    span.head_size = head_size_;
    for (int b = 0; b < 2 * kSpanBlocks; b++) {
      int at = std::clamp(index * kSpan + b * kBlockSize, layer.first_seen(first.position), length - 1);
      span.pages[b] = cache.page(chunk.block(layer.table, at), place);
    }
    for (int done = 0, tiles = ceil_div(rows, kAttentionRows); done < rows; tiles--) {
      int count = ceil_div(rows - done, tiles), begin[kAttentionRows], end[kAttentionRows];
      const float* queries[kAttentionRows];
      for (int r = 0; r < count; r++) {
        const Row& row = step.rows[row_of(done + r)];
        begin[r] = std::clamp(layer.first_seen(row.position) - index * kSpan, 0, kSpan);
        end[r] = std::clamp(layer.end_seen(step, row) - index * kSpan, 0, kSpan);
        queries[r] = qkv.row(row_of(done + r)) + head_of(done + r) * head_size_;
      }
      Softmax parts[kAttentionRows];
      alignas(kCacheLine) float outputs[kAttentionRows][kMaxHeadSize];
      with_constant<kAttentionRows>(count, [&]<int R>() {
        auto kernel = done == 0 ? attend_span<uint16_t, R, true> : attend_span<uint16_t, R, false>;
        if (cache.quantized) kernel = done == 0 ? attend_span<int8_t, R, true> : attend_span<int8_t, R, false>;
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
  for (int r = 0; whole && r < rows; r++) normalize(totals[r], layer, head_of(r), output_of(r), head_size_);
}

void Attention::run(Pool& pool, const Step& step, const KvCache& cache, const AttentionLayer& layer, const Buffer& qkv,
                    Buffer& out) {
  out.rows = qkv.rows;
  pool.for_each(int(items_.size()), [&](int item, int) { attend(items_[item], step, cache, layer, qkv); });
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
