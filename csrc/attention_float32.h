// Attention in float32, over a cache of halves or bytes.
#pragma once
#include "attention_span.h"

namespace TOKENMILL::in_float32 {

inline F32 load_cached(const uint16_t* from) { return load_half(from); }
inline F32 load_cached(const int8_t* from) { return load_bytes(from); }

template <class Element>
constexpr bool kScaled = sizeof(Element) == 1;

// The scales of the vector of tokens from `token` on.
inline F32 load_scales(std::byte* tile, int head_size, unsigned token) {
  return load(scales_of(tile, head_size) + token % kBlockSize);
}

// Scores for V vectors of keys from `first` on. The first tile to visit a span fetches its values.
template <class Element, int R, int V, bool kFetch>
void score(const Span& span, unsigned first, const Query* queries, float (*scores)[kSpan]) {
  constexpr int kPages = ceil_div(V * kLanes, kBlockSize);
  const KvCache::Page* pages = span.pages + first / kBlockSize;
  const Element* keys[kPages];
  UNROLL for (int p = 0; p < kPages; p++) keys[p] = reinterpret_cast<const Element*>(pages[p].keys);
  F32 sum[R][V] = {};
  for (size_t d = 0, size = span.head_size; d < size; d++) {
    UNROLL for (int p = 0; kFetch && p < kPages; p++)
        __builtin_prefetch(pages[p].values + d * kBlockSize * sizeof(Element));
    add_outer_product(
        sum, [&](int r) { return queries[r].values[d]; },
        [&](int v) { return load_cached(keys[v * kLanes / kBlockSize] + d * kBlockSize + v * kLanes % kBlockSize); });
  }
  UNROLL for (int v = 0; v < V; v++) {
    F32 scales =
        kScaled<Element> ? load_scales(pages[v * kLanes / kBlockSize].keys, span.head_size, v * kLanes) : splat(1.f);
    UNROLL for (int r = 0; r < R; r++) store(scores[r] + first + v * kLanes, sum[r][v] * scales);
  }
}

// Turns scores[from, to) into weights. Those outside [begin, end) become exact zeros, which change no sum.
inline Softmax soften(float* scores, int from, int to, int begin, int end, float scale) {
  if (begin >= end) {
    std::fill(scores + from, scores + to, 0.f);
    return {};
  }
  float highest = mask_scores(scores, from, to, begin, end);
  F32 sum{};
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

// R query rows, in order of position, against one span. Row r sees the span's tokens [begin[r], end[r]).
template <class Element, int R, bool kFetch>
[[gnu::noinline]] void attend_span(const Span& span, const Query* queries, const int* begin, const int* end,
                                   Softmax* softmax, float (*out)[kMaxHeadSize]) {
  alignas(kCacheLine) float scores[R][kSpan];
  int from = begin[0] / kScoreColumns * kScoreColumns, to = round_up(end[R - 1], kScoreColumns);
  cover<tile_vectors(R), kAttentionVectors>(
      from, to, [&]<int V>(int first) { score<Element, R, V, kFetch>(span, first, queries, scores); });
  for (int r = 0; r < R; r++) softmax[r] = soften(scores[r], from, to, begin[r], end[r], queries[r].scale);
  for (int at = from; kScaled<Element> && at < to; at += kLanes) {
    F32 scales = load_scales(span.pages[at / kBlockSize].values, span.head_size, at);
    UNROLL for (int r = 0; r < R; r++) store(scores[r] + at, load(scores[r] + at) * scales);
  }
  cover<tile_vectors(R), 1>(
      0, span.head_size, [&]<int V>(int d) { mix<Element, R, V, kFetch>(span, begin[0], end[R - 1], d, scores, out); });
}

}  // namespace TOKENMILL::in_float32
