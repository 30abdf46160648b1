// Each output is summed over its groups from left to right, whatever the tile, the batch or the thread.
#include <type_traits>

#include "matrix.h"

namespace TOKENMILL {
namespace {

// Tokens that pass over a panel while it is hot. Their activations stay in the second-level cache.
constexpr int kBlockTokens = 96;
// How far ahead a lone tile fetches: about the bytes that memory delivers within its latency.
constexpr int kStreamAhead = 4096;

// Weights to fetch while a tile computes: `lines` cache lines for each group.
struct Prefetch {
  const char* next;
  int lines;
};

template <int T, Quantized Group>
inline void add_group(const Group& w, const std::byte* rows, size_t stride, int group, F32 (&out)[T][2]) {
  constexpr bool kInt4 = std::is_same_v<Group, Int4Group>, kWidens = kInt4 && kInt4Widens;
  auto x = [&](int t) -> auto& { return reinterpret_cast<const QuantizedGroup*>(rows + t * stride)[group]; };
  I32 sum[T][2];
  UNROLL for (int t = 0; t < T; t++) {
    int32_t offset = kWidens ? 0 : kInt4 ? x(t).int4_offset : kInt8Bias ? x(t).int8_offset : 0;
    sum[t][0] = sum[t][1] = splat(offset);
  }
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
    UNROLL for (int h = 0; h < 2; h++) {
      I32 total = kWidens ? widen(sum[t][h]) + x(t).int4_offset : sum[t][h];
      out[t][h] = fma(to_float(total), scales[h] * x(t).scale, out[t][h]);
    }
  }
}

template <int T, class Group>
inline void add_group(const Group& w, const std::byte* rows, size_t stride, int group, F32 (&out)[T][2]) {
  for (int c = 0; c < kGroup; c++) {
    F32 weights[2] = {w.column(c, 0), w.column(c, 1)};
    UNROLL for (int t = 0; t < T; t++) {
      F32 value = splat(reinterpret_cast<const float*>(rows + t * stride)[group * kGroup + c]);
      UNROLL for (int h = 0; h < 2; h++) out[t][h] = fma(weights[h], value, out[t][h]);
    }
  }
}

template <int T, class Group>
[[gnu::noinline]] void tile(const Group* w, const Buffer& x, int token, const float* bias, Prefetch prefetch, float* to,
                            size_t to_stride) {
  F32 out[T][2];
  UNROLL for (int t = 0; t < T; t++) {
    UNROLL for (int h = 0; h < 2; h++) out[t][h] = bias ? load(bias + h * kLanes) : F32{};
  }
  const std::byte* rows = x.row<std::byte>(token);
  size_t stride = x.row_bytes;
  for (int group = 0, groups = x.groups; group < groups; group++) {
    for (int line = 0; line < prefetch.lines; line++, prefetch.next += kCacheLine) __builtin_prefetch(prefetch.next);
    add_group<T>(w[group], rows, stride, group, out);
  }
  UNROLL for (int t = 0; t < T; t++) {
    UNROLL for (int h = 0; h < 2; h++) store(to + t * to_stride + h * kLanes, out[t][h]);
  }
}

template <class Group>
void multiply_panel(const Matrix& weights, int panel, const Buffer& x, int first, int tokens, float* to,
                    size_t to_stride) {
  const Group* w = weights.panel<Group>(panel);
  const float* bias = weights.bias.empty() ? nullptr : &weights.bias[panel * kPanelRows];
  // Several tiles share out the fetch of the next panel, so that memory is busy during all of them.
  int tiles = ceil_div(tokens, kTileTokens);
  Prefetch prefetch{reinterpret_cast<const char*>(w) + (tiles == 1 ? kStreamAhead : sizeof(Group) * x.groups),
                    ceil_div(sizeof(Group), kCacheLine * tiles)};
  for (int done = 0; done < tokens; tiles--) {
    int count = ceil_div(tokens - done, tiles);
    with_constant<kTileTokens>(
        count, [&]<int T>() { tile<T>(w, x, first + done, bias, prefetch, to + done * to_stride, to_stride); });
    prefetch.next += prefetch.lines * x.groups * kCacheLine;
    done += count;
  }
}

// A band is one group of outputs, so a gated band can be quantized by the thread that computed it.
template <class Group>
void multiply_band(const Matrix& weights, int band, const Buffer& x, int first, int tokens, Buffer& out) {
  if (!weights.gated) {
    for (int column = band * kGroup; column < (band + 1) * kGroup; column += kPanelRows)
      multiply_panel<Group>(weights, column / kPanelRows, x, first, tokens, out.row(first) + column,
                            out.groups * kGroup);
    return;
  }
  alignas(kCacheLine) float both[kBlockTokens][2 * kGroup];
  for (int column = 0; column < 2 * kGroup; column += kPanelRows)
    multiply_panel<Group>(weights, (band * 2 * kGroup + column) / kPanelRows, x, first, tokens, both[0] + column,
                          2 * kGroup);
  for (int t = 0; t < tokens; t++) {
    alignas(kCacheLine) float product[kGroup];
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      F32 gate = load(both[t] + 2 * i), up = load(both[t] + 2 * i + kLanes);
      store(product + i, gate / (1.f + exp2(gate * -kLog2E)) * up);
    }
    out.put(first + t, band, 1, product);
  }
}

}  // namespace

void matmul(Pool& pool, const Buffer& x, const Matrix& weights, Buffer& out) {
  out.rows = x.rows;
  int bands = out.groups, blocks = ceil_div(x.rows, kBlockTokens);
  if (!blocks) return;
  int block_tokens = round_up(ceil_div(x.rows, blocks), kTileTokens);
  with_group_type(weights.format, [&]<class Group>() {
    pool.for_each(bands * ceil_div(x.rows, block_tokens), [&](int item, int) {
      int first = item / bands * block_tokens;
      multiply_band<Group>(weights, item % bands, x, first, std::min(block_tokens, x.rows - first), out);
    });
  });
}

}  // namespace TOKENMILL
