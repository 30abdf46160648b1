// Attention in 16-bit integers. Sums of their products are exact, so no tile or order can change a bit.
#pragma once
#include "attention_span.h"
#include "kv_int16.h"

namespace TOKENMILL::in_int16 {

// Reads the scales of the span's tokens [begin, end), and of the rest of their tiles.
inline void load_scales(Span& span, int begin, int end, bool quantized) {
  for (int at = begin / kScoreColumns * kScoreColumns; at < round_up(end, kScoreColumns); at += kBlockSize) {
    const KvCache::Page* page = span.pages + at / kBlockSize;
    if (!quantized) {
      load_coded_scales(*page, span.key_scales + at, span.value_scales + at);
      continue;
    }
    __builtin_prefetch(scales_of(page[kSpanBlocks].keys, span.head_size));
    __builtin_prefetch(scales_of(page[kSpanBlocks].values, span.head_size));
    load_float_scales(*page, span.head_size, span.key_scales + at, span.value_scales + at);
  }
}

// Prefetches the keys or the values of pages, one page after another, which is faster than several side by side.
template <std::byte* KvCache::Page::* kTile>
class Prefetcher {
 public:
  Prefetcher(const KvCache::Page* pages, size_t tile_bytes) : next_page_(pages), tile_bytes_(tile_bytes) {}

  template <int kBytes>
  void advance() {
    if (at_ >= end_) {
      at_ = next_page_++->*kTile;
      end_ = at_ + tile_bytes_;
    }
    UNROLL for (int i = 0; i < kBytes; i += kCacheLine) __builtin_prefetch(at_ + i);
    at_ += kBytes;
  }

 private:
  const KvCache::Page* next_page_;
  size_t tile_bytes_;
  const std::byte *at_ = nullptr, *end_ = nullptr;
};

// Scores for V vectors of keys from `first` on, but for the queries' scales. The first tile to visit a span fetches
// its values.
template <class Element, int R, int V, bool kFetch>
void score(const Span& span, unsigned first, const Query* queries, float (*scores)[kSpan]) {
  constexpr int kPages = ceil_div(V * kLanes, kBlockSize);
  const KvCache::Page* pages = span.pages + first / kBlockSize;
  I32 sum[R][V] = {};
  size_t pair = 0, pairs = span.head_size / 2;
  Prefetcher<&KvCache::Page::values> ahead(pages, span.head_size * kBlockSize * sizeof(Element));
  do {
    size_t offset = pair * 2 * kBlockSize;
    if constexpr (kFetch) ahead.advance<kPages * 2 * kBlockSize * sizeof(Element)>();
    add_outer_product(
        sum, [&](int r) { return load<int32_t>(queries[r].rounded + 2 * pair); },
        [&](int v) {
          auto* keys = reinterpret_cast<const Element*>(pages[v * kLanes / kBlockSize].keys);
          return load_pairs(keys + offset + v * kLanes % kBlockSize * 2);
        });
  } while (++pair < pairs);
  UNROLL for (int v = 0; v < V; v++) {
    F32 scales = load(span.key_scales + first + v * kLanes);
    UNROLL for (int r = 0; r < R; r++) store(scores[r] + first + v * kLanes, to_float(sum[r][v]) * scales);
  }
}

// Replaces each x by 2^(x * scale), within 5e-6, which is finer than a weight is rounded. The result is exactly 0
// below 2^-60, so masked scores vanish, and no product with a value's scale is subnormal.
// The vectors advance together, since one alone would be a long chain of dependent instructions.
template <int V>
[[gnu::always_inline]] inline void exponentiate(F32 (&x)[V], F32 scale) {
  F32 shifted[V], power[V];
  UNROLL for (int v = 0; v < V; v++) shifted[v] = fma(x[v], scale, splat(kRounder));
  UNROLL for (int v = 0; v < V; v++) x[v] = fma(x[v], scale, kRounder - shifted[v]);
  UNROLL for (int v = 0; v < V; v++) power[v] = splat(9.67590e-3f);
  UNROLL for (float coefficient : {5.592078e-2f, 2.4022109e-1f, 6.9312114e-1f, 1.f}) {
    UNROLL for (int v = 0; v < V; v++) power[v] = fma(power[v], x[v], splat(coefficient));
  }
  UNROLL for (int v = 0; v < V; v++) {
    x[v] = shifted[v] < kRounder - 60 ? F32{} : F32(U32(power[v]) + (U32(shifted[v]) << 23));
  }
}

struct WeightSums {
  float plain, scaled;
};

// Turns scores[from, to) into softmax weights times their values' scales.
inline WeightSums weigh(const Span& span, float* scores, int from, int to, float highest, float scale) {
  F32 plain{}, scaled{};
  for (int i = from; i < to; i += kScoreColumns) {
    F32 weights[kAttentionVectors];
    UNROLL for (int v = 0; v < kAttentionVectors; v++) weights[v] = load(scores + i + v * kLanes) - highest;
    exponentiate(weights, splat(scale));
    UNROLL for (int v = 0; v < kAttentionVectors; v++) {
      F32 weight = weights[v] * load(span.value_scales + i + v * kLanes);
      store(scores + i + v * kLanes, weight);
      plain += weights[v];
      scaled += weight;
    }
  }
  return {reduce_sum(plain), reduce_sum(scaled)};
}

// V vectors of output from dimension `d` on. The first tile to visit a span fetches the next span's keys.
template <class Element, int R, int V, bool kFetch>
void mix(const Span& span, size_t first_block, size_t end_block, int d, const int16_t (*weights)[kSpan],
         const float* weight_scales, float (*out)[kMaxHeadSize]) {
  I32 sum[R][V] = {};
  size_t block = first_block, size = span.head_size;
  // Each pass over the span takes its own share of the pages.
  const KvCache::Page* share = span.pages + kSpanBlocks + d * (end_block - first_block) / size;
  Prefetcher<&KvCache::Page::keys> ahead(share, size * kBlockSize * sizeof(Element));
  do {
    auto* values = reinterpret_cast<const Element*>(span.pages[block].values) + 2 * d;
#pragma GCC unroll 1
    for (size_t slot = 0; slot < kBlockSize; slot += 2, values += 2 * size) {
      if constexpr (kFetch) ahead.advance<V * kLanes * 2 * sizeof(Element)>();
      add_outer_product(
          sum, [&](int r) { return load<int32_t>(weights[r] + block * kBlockSize + slot); },
          [&](int v) { return load_pairs(values + 2 * v * kLanes); });
    }
  } while (++block < end_block);
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < V; v++) store(out[r] + d + v * kLanes, to_float(sum[r][v]) * weight_scales[r]);
  }
}

// R query rows, in order of position, against one span. Row r sees the span's tokens [begin[r], end[r]).
template <class Element, int R, bool kFetch>
[[gnu::noinline]] void attend_span(const Span& span, const Query* queries, const int* begin, const int* end,
                                   Softmax* softmax, float (*out)[kMaxHeadSize]) {
  alignas(kCacheLine) float scores[R][kSpan];
  int from = begin[0] / kScoreColumns * kScoreColumns, to = round_up(end[R - 1], kScoreColumns);
  cover<tile_vectors(R), kAttentionVectors>(
      from, to, [&]<int V>(int first) { score<Element, R, V, kFetch>(span, first, queries, scores); });

  // Each stage takes all rows, so that one row's reductions overlap the next one's work.
  float highest[R], weight_scales[R];
#pragma GCC unroll 1
  for (int r = 0; r < R; r++) highest[r] = begin[r] < end[r] ? mask_scores(scores[r], from, to, begin[r], end[r]) : 0;
#pragma GCC unroll 1
  for (int r = 0; r < R; r++) {
    if (begin[r] < end[r]) {
      WeightSums sums = weigh(span, scores[r], from, to, highest[r], queries[r].scale);
      softmax[r] = {highest[r] * queries[r].scale, sums.plain};
      // A row's rounded weights add up to about 2^15, so their products with values add up to about 2^30 at most.
      weight_scales[r] = sums.scaled * (1 / kMaxInt16);
    } else {
      std::fill(scores[r] + from, scores[r] + to, 0.f);
      softmax[r] = {};
      weight_scales[r] = 1;
    }
  }
  alignas(kCacheLine) int16_t weights[R][kSpan];
#pragma GCC unroll 1
  for (int r = 0; r < R; r++) {
    float factor = 1 / weight_scales[r];
    for (int i = from; i < to; i += kScoreColumns)
      UNROLL for (int v = 0; v < kScoreColumns; v += kLanes)
          store_int16(weights[r] + i + v, load(scores[r] + i + v), factor);
  }

  cover<tile_vectors(R), 1>(0, span.head_size, [&]<int V>(int d) {
    mix<Element, R, V, kFetch>(span, begin[0] / kBlockSize, ceil_div(end[R - 1], kBlockSize), d, weights, weight_scales,
                               out);
  });
}

}  // namespace TOKENMILL::in_int16
