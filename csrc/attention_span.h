// What attention's kernels have in common. Each takes a tile of query rows over one span of the cache.
#pragma once
#include <bit>

#include "attention.h"

namespace TOKENMILL {

// Long enough to hide the merge, short enough that a few thousand tokens fill many threads.
constexpr int kSpan = 256, kSpanBlocks = kSpan / kBlockSize;
// Scores are computed in whole tiles of this many keys.
constexpr int kScoreColumns = kAttentionVectors * kLanes;
static_assert(kScoreColumns % kBlockSize == 0, "a tile of scores starts at a page");

// A tile with fewer rows is made wider, so that it still has enough sums to keep the multipliers busy.
constexpr int tile_vectors(int rows) {
  return std::bit_floor(unsigned(std::min(8, kAttentionRows * kAttentionVectors / rows)));
}

// Unnormalized softmax-weighted values. Scores are in units of log 2.
struct Softmax {
  float max = -kInfinity, sum = 0;
};

struct Span {
  // Its own pages, and those that are read next, for prefetching. Outside what the rows see, the nearest page repeats.
  KvCache::Page pages[2 * kSpanBlocks];
  int head_size;
  // Only for attention in integers.
  alignas(kCacheLine) float key_scales[kSpan], value_scales[kSpan];
};

// One head of one token.
struct Query {
  const float* values;
  const int16_t* rounded;  // Only for attention in integers.
  float scale;             // Turns a product with a key into a score.
  int first_seen, end_seen;
  int row, head;
  Softmax total = {};
};

inline F32 multiply_add(F32 sum, F32 a, F32 b) { return fma(a, b, sum); }
inline I32 multiply_add(I32 sum, I32 a, I32 b) { return dot_int16(sum, a, b); }

// sum[r][v] += scalar(r) x vector(v). Whichever operands are fewer stay in registers.
template <class Sum, int R, int V, class Scalar, class Vector>
[[gnu::always_inline]] inline void add_outer_product(Sum (&sum)[R][V], Scalar scalar, Vector vector) {
  Sum held[std::min(R, V)];
  if constexpr (R < V) {
    UNROLL for (int r = 0; r < R; r++) held[r] = splat(scalar(r));
    UNROLL for (int v = 0; v < V; v++) {
      Sum operand = vector(v);
      UNROLL for (int r = 0; r < R; r++) sum[r][v] = multiply_add(sum[r][v], held[r], operand);
    }
  } else {
    UNROLL for (int v = 0; v < V; v++) held[v] = vector(v);
    UNROLL for (int r = 0; r < R; r++) {
      Sum operand = splat(scalar(r));
      UNROLL for (int v = 0; v < V; v++) sum[r][v] = multiply_add(sum[r][v], operand, held[v]);
    }
  }
}

// Covers [at, end) with calls of body<V>(at), at the widest V that fits, down to `Least` vectors.
template <int V, int Least, class Body>
[[gnu::always_inline]] inline void cover(int at, int end, const Body& body) {
  for (; at + V * kLanes <= end; at += V * kLanes) body.template operator()<V>(at);
  if constexpr (V > Least) cover<V / 2, Least>(at, end, body);
}

// Returns the highest of scores[begin, end), after it has set the rest of [from, to) to minus infinity.
inline float mask_scores(float* scores, int from, int to, int begin, int end) {
  std::fill(scores + from, scores + begin, -kInfinity);
  std::fill(scores + end, scores + to, -kInfinity);
  F32 top[kAttentionVectors];
  UNROLL for (F32& each : top) each = splat(-kInfinity);
  for (int i = from; i < to; i += kScoreColumns)
    UNROLL for (int v = 0; v < kAttentionVectors; v++) top[v] = max(top[v], load(scores + i + v * kLanes));
  UNROLL for (F32 each : top) top[0] = max(top[0], each);
  return reduce_max(top[0]);
}

}  // namespace TOKENMILL
