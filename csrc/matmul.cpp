// Each output is summed over its groups from left to right, whatever the tile, the batch or the thread.
#include <type_traits>

#include "matrix.h"

namespace TOKENMILL {
namespace {

// Tokens that pass over a panel while it is hot. Their activations stay in the second-level cache.
constexpr int kBlockTokens = 96;
// The two ways of `Reading`.
constexpr int kStreams = 4, kBytesAhead = 4096;

template <int T, Quantized Group>
[[gnu::always_inline]] inline void add_group(const Group& w, const std::byte* rows, size_t stride, int group,
                                             F32 (&out)[T][2]) {
  constexpr bool kInt4 = std::is_same_v<Group, Int4Group>;
  auto x = [&](int t) -> auto& { return reinterpret_cast<const QuantizedGroup*>(rows + t * stride)[group]; };
  I32 sum[T][2];
  UNROLL for (int t = 0; t < T; t++) sum[t][0] = sum[t][1] = splat(kInt4 ? x(t).int4_offset : x(t).int8_offset);
  UNROLL for (int q = 0; q < kQuads; q++) {
    I32 weights[2] = {w.quad(q, 0), w.quad(q, 1)};
    UNROLL for (int t = 0; t < T; t++) {
      auto quad = load_quad(x(t).values, q);
      UNROLL for (int h = 0; h < 2; h++) sum[t][h] =
          kInt4 ? dot_int4(sum[t][h], weights[h], quad) : dot_int8(sum[t][h], weights[h], quad);
    }
  }
  F32 scales[2] = {load_half(w.scales[0]), load_half(w.scales[1])};
  UNROLL for (int t = 0; t < T; t++) {
    UNROLL for (int h = 0; h < 2; h++) out[t][h] =
        fma(to_float(kInt4 ? widen(sum[t][h]) : sum[t][h]), scales[h] * x(t).scale, out[t][h]);
  }
}

template <int T, class Group>
[[gnu::always_inline]] inline void add_group(const Group& w, const std::byte* rows, size_t stride, int group,
                                             F32 (&out)[T][2]) {
  for (int c = 0; c < kGroup; c++) {
    F32 weights[2] = {w.column(c, 0), w.column(c, 1)};
    UNROLL for (int t = 0; t < T; t++) {
      F32 value = splat(reinterpret_cast<const float*>(rows + t * stride)[group * kGroup + c]);
      UNROLL for (int h = 0; h < 2; h++) out[t][h] = fma(weights[h], value, out[t][h]);
    }
  }
}

template <int T>
void start_sums(const Matrix& weights, int panel, F32 (&sums)[T][2]) {
  UNROLL for (int h = 0; h < 2; h++) {
    F32 bias = weights.bias.empty() ? F32{} : load(&weights.bias[panel * kPanelRows + h * kLanes]);
    UNROLL for (int t = 0; t < T; t++) sums[t][h] = bias;
  }
}

template <int T>
void store_sums(const F32 (&sums)[T][2], float* to, size_t stride) {
  UNROLL for (int t = 0; t < T; t++) {
    UNROLL for (int h = 0; h < 2; h++) store(to + t * stride + h * kLanes, sums[t][h]);
  }
}

// A gated band is one group of outputs, so that the thread which computed it can also quantize it.
using GateAndUp = float[2 * kGroup];
constexpr int kGatedPanels = 2 * kGroup / kPanelRows;

void activate(const GateAndUp* both, int first, int tokens, int band, Buffer& out) {
  for (int t = 0; t < tokens; t++) {
    alignas(kCacheLine) float product[kGroup];
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      F32 gate = load(both[t] + 2 * i), up = load(both[t] + 2 * i + kLanes);
      store(product + i, gate / (1.f + exp2(min(gate * -kLog2E, splat(126.f)))) * up);
    }
    out.put(first + t, band, 1, product);
  }
}

// All T tokens against `streams` panels that lie `apart` panels from each other.
template <int T, class Group, bool kAhead>
[[gnu::noinline]] void stream_tile(const Matrix& weights, int panel, int apart, int streams, const Buffer& x,
                                   F32 (*__restrict sums)[T][2]) {
  if (kAhead) streams = 1;
  for (int s = 0; s < streams; s++) start_sums(weights, panel + s * apart, sums[s]);
  const Group* w = weights.panel<Group>(panel);
  const std::byte* rows = x.row<std::byte>(0);
  size_t stride = x.row_bytes, distance = size_t(apart) * x.groups;
  for (int group = 0, groups = x.groups; group < groups; group++) {
    UNROLL for (size_t at = 0; kAhead && at < sizeof(Group); at += kCacheLine)
        __builtin_prefetch(reinterpret_cast<const char*>(w + group) + kBytesAhead + at);
    for (int s = 0; s < streams; s++) add_group<T>(w[s * distance + group], rows, stride, group, sums[s]);
  }
}

template <int T, class Group>
void multiply_few(Pool& pool, const Buffer& x, const Matrix& weights, Buffer& out, Reading reading) {
  // A unit is a panel or a gated band. Many threads need many items more than they need streams.
  int units = weights.gated ? out.groups : weights.panels;
  int items =
      reading == Reading::ahead ? units : ceil_div(units, std::clamp(units / (2 * pool.threads()), 1, kStreams));
  auto tile = items == units ? stream_tile<T, Group, true> : stream_tile<T, Group, false>;
  pool.for_each(items, [&](int item, int) {
    int streams = ceil_div(units - item, items);
    F32 sums[kStreams][T][2];
    if (!weights.gated) {
      tile(weights, item, items, streams, x, sums);
      for (int s = 0; s < streams; s++)
        store_sums(sums[s], out.row(0) + (item + s * items) * kPanelRows, out.groups * kGroup);
      return;
    }
    alignas(kCacheLine) GateAndUp both[kStreams][T];
    for (int p = 0; p < kGatedPanels; p++) {
      tile(weights, item * kGatedPanels + p, items * kGatedPanels, streams, x, sums);
      for (int s = 0; s < streams; s++) store_sums(sums[s], both[s][0] + p * kPanelRows, 2 * kGroup);
    }
    for (int s = 0; s < streams; s++) activate(both[s], 0, T, item + s * items, out);
  });
}

// T tokens against one panel. Fetches `lines` cache lines from `next` on for each group.
template <int T, class Group>
[[gnu::noinline]] void tile(const Matrix& weights, int panel, const Buffer& x, int token, const char* next, int lines,
                            float* to, size_t to_stride) {
  F32 sums[T][2];
  start_sums(weights, panel, sums);
  const Group* w = weights.panel<Group>(panel);
  const std::byte* rows = x.row<std::byte>(token);
  size_t stride = x.row_bytes;
  for (int group = 0, groups = x.groups; group < groups; group++) {
    for (int line = 0; line < lines; line++, next += kCacheLine) __builtin_prefetch(next);
    add_group<T>(w[group], rows, stride, group, sums);
  }
  store_sums(sums, to, to_stride);
}

template <class Group>
void multiply_panel(const Matrix& weights, int panel, const Buffer& x, int first, int tokens, float* to,
                    size_t to_stride) {
  // The tiles share out the fetch of the next panel, so that memory is busy while they compute.
  int tiles = ceil_div(tokens, kTileTokens), lines = ceil_div(sizeof(Group), kCacheLine * tiles);
  auto *next = reinterpret_cast<const char*>(weights.panel<Group>(panel + 1)), *end = next + sizeof(Group) * x.groups;
  for (int done = 0; done < tokens; tiles--, next += lines * x.groups * kCacheLine) {
    int count = ceil_div(tokens - done, tiles);
    with_constant<kTileTokens>(count, [&]<int T>() {
      tile<T, Group>(weights, panel, x, first + done, next, next < end ? lines : 0, to + done * to_stride, to_stride);
    });
    done += count;
  }
}

template <class Group>
void multiply_many(Pool& pool, const Buffer& x, const Matrix& weights, Buffer& out) {
  // Blocks get smaller when there would be too few items for the threads.
  int bands = out.groups, blocks = std::max(ceil_div(x.rows, kBlockTokens), ceil_div(2 * pool.threads(), bands));
  int block_tokens = round_up(ceil_div(x.rows, blocks), kTileTokens);
  pool.for_each(bands * ceil_div(x.rows, block_tokens), [&](int item, int) {
    int band = item % bands, first = item / bands * block_tokens, tokens = std::min(block_tokens, x.rows - first);
    if (!weights.gated) {
      for (int column = band * kGroup; column < (band + 1) * kGroup; column += kPanelRows)
        multiply_panel<Group>(weights, column / kPanelRows, x, first, tokens, out.row(first) + column, bands * kGroup);
      return;
    }
    alignas(kCacheLine) GateAndUp both[round_up(kBlockTokens, kTileTokens)];
    for (int p = 0; p < kGatedPanels; p++)
      multiply_panel<Group>(weights, band * kGatedPanels + p, x, first, tokens, both[0] + p * kPanelRows, 2 * kGroup);
    activate(both, first, tokens, band, out);
  });
}

}  // namespace

void matmul(Pool& pool, const Buffer& x, const Matrix& weights, Buffer& out, Reading reading) {
  out.rows = x.rows;
  if (!x.rows) return;
  with_group_type(weights.format, [&]<class Group>() {
    if (x.rows > kTileTokens) return multiply_many<Group>(pool, x, weights, out);
    with_constant<kTileTokens>(x.rows, [&]<int T>() { multiply_few<T, Group>(pool, x, weights, out, reading); });
  });
}

}  // namespace TOKENMILL
