// A few tokens against one panel. Each output is summed over its groups from left to right, whatever the tile.
#pragma once
#include "paired.h"

namespace TOKENMILL {

// Rows of activations. A tile makes its own: passing one copies it through the stack, and that load waits for the
// last tile's results to reach the cache.
struct Inputs {
  const std::byte *rows, *group_sums;
  size_t stride;

  Inputs(const Buffer& x, int first, int first_group = 0)
      : rows(x.row<std::byte>(first) + first_group * (x.quantized ? sizeof(QuantizedGroup) : kGroup * sizeof(float))),
        group_sums(x.row<std::byte>(first) + x.groups * sizeof(QuantizedGroup) + first_group * sizeof(GroupSums)),
        stride(x.row_bytes) {}

  void skip(int tokens) {
    rows += tokens * stride;
    group_sums += tokens * stride;
  }

  template <class Element>
  const Element* row(int token) const {
    return reinterpret_cast<const Element*>(rows + token * stride);
  }
  const GroupSums* sums(int token) const { return reinterpret_cast<const GroupSums*>(group_sums + token * stride); }
};

template <int T, Quantized Block>
[[gnu::always_inline]] inline void add_group(const Block& w, int own, const Floats* row_scales, const Inputs& inputs,
                                             size_t group, F32 (&out)[T][2]) {
  constexpr Levels kLevels = Block::kLevels;
  constexpr bool kNarrow = kIsNarrow<Block>;
  constexpr bool kStartsLate = kLevels == Levels::less32 && kNarrow && kInt4Widens;
  constexpr int kPartQuads = kQuads / Block::kParts;
  auto x = [&](int t) -> auto& { return inputs.row<QuantizedGroup>(t)[group]; };
  UNROLL for (int part = 0; part < Block::kParts; part++) {
    auto start = [&](int t) {
      if constexpr (kLevels == Levels::less32) return splat(inputs.sums(t)[group].half_offsets[part]);
      if constexpr (kLevels == Levels::less_bias && Block::kParts == 2)
        return splat(inputs.sums(t)[group].half_offsets[part]) * (kInt8Bias / 32);
      return splat(kLevels == Levels::plain ? 0 : kLevels == Levels::less8 ? x(t).int4_offset : x(t).int8_offset);
    };
    I32 sum[T][2];
    UNROLL for (int t = 0; t < T; t++) sum[t][0] = sum[t][1] = kStartsLate ? I32{} : start(t);
    UNROLL for (int q = part * kPartQuads; q < (part + 1) * kPartQuads; q++) {
      I32 weights[2] = {w.quad(own, q, 0), w.quad(own, q, 1)};
      UNROLL for (int t = 0; t < T; t++) {
        auto quad = load_quad(x(t).values, q);
        UNROLL for (int h = 0; h < 2; h++) sum[t][h] =
            kNarrow ? dot_int4(sum[t][h], weights[h], quad) : dot_int8(sum[t][h], weights[h], quad);
      }
    }
    F32 scales[2] = {scale_of(w, row_scales, own, part, 0), scale_of(w, row_scales, own, part, 1)};
    UNROLL for (int t = 0; t < T; t++) {
      UNROLL for (int h = 0; h < 2; h++) {
        I32 whole = kNarrow ? widen(sum[t][h]) : sum[t][h];
        if constexpr (HasPartOffsets<Block>) {
          // `half_offsets` is the sum of the part's inputs, times -32.
          F32 shift =
              w.part_offset(own, part, h) * (-1.f / 32) * to_float(splat(inputs.sums(t)[group].half_offsets[part]));
          out[t][h] = fma(fma(to_float(whole), scales[h], shift), splat(x(t).scale), out[t][h]);
        } else {
          out[t][h] = fma(to_float(kStartsLate ? whole + start(t) : whole), scales[h] * x(t).scale, out[t][h]);
        }
      }
    }
  }
  if constexpr (HasOffsets<Block>) {
    F32 offsets[2] = {w.offset(own, 0), w.offset(own, 1)};
    UNROLL for (int t = 0; t < T; t++) {
      UNROLL for (int h = 0; h < 2; h++) out[t][h] = fma(offsets[h], splat(inputs.sums(t)[group].total), out[t][h]);
    }
  }
}

template <int T, class Group>
[[gnu::always_inline]] inline void add_group(const PairedGroup<Group>& w, int, const Floats*, const Inputs& inputs,
                                             size_t group, F32 (&out)[T][2]) {
  constexpr int kApart = kQuads / 2;
  auto x = [&](int t) -> auto& { return inputs.row<QuantizedGroup>(t)[group]; };
  I32 sum[T][2];
  UNROLL for (int t = 0; t < T; t++) sum[t][0] = sum[t][1] =
      I32(splat(inputs.sums(t)[group].paired_starts[Group::kLevels == Levels::plain]));
  UNROLL for (int q = 0; q < kApart; q++) {
    I32 first[2] = {w.quads[q][0], w.quads[q][1]}, second[2] = {w.quads[q + kApart][0], w.quads[q + kApart][1]};
    UNROLL for (int t = 0; t < T; t++) {
      auto a = load_quad(x(t).values, q), b = load_quad(x(t).values, q + kApart);
      UNROLL for (int h = 0; h < 2; h++) sum[t][h] =
          q < kQuadPairs ? dot_int8(sum[t][h], add_bytes(first[h], b), add_bytes(second[h], a))
                         : dot_int8(dot_int8(sum[t][h], first[h], a), second[h], b);
    }
  }
  UNROLL for (int t = 0; t < T; t++) {
    UNROLL for (int h = 0; h < 2; h++) {
      out[t][h] = fma(F32(sum[t][h]) - w.row_terms[h], w.scale(0, 0, h) * x(t).scale, out[t][h]);
      if constexpr (HasOffsets<Group>) out[t][h] = fma(w.offset(0, h), splat(inputs.sums(t)[group].total), out[t][h]);
    }
  }
}

template <int T, class Block>
[[gnu::always_inline]] inline void add_group(const Block& w, int, const Floats*, const Inputs& inputs, size_t group,
                                             F32 (&out)[T][2]) {
  for (int c = 0; c < kGroup; c++) {
    F32 weights[2] = {w.columns[c].get(0), w.columns[c].get(1)};
    UNROLL for (int t = 0; t < T; t++) {
      F32 value = splat(inputs.row<float>(t)[size_t(group) * kGroup + c]);
      UNROLL for (int h = 0; h < 2; h++) out[t][h] = fma(weights[h], value, out[t][h]);
    }
  }
}

template <class Block>
constexpr size_t kGroupBytes = sizeof(Block) / Block::kGroups;

inline const float* bias_of(const Matrix& weights, int panel) {
  static constexpr float kZeros[kPanelRows] = {};
  return weights.bias.empty() ? kZeros : &weights.bias[size_t(panel) * kPanelRows];
}

template <int T>
void load_sums(F32 (&sums)[T][2], const float* from, size_t stride) {
  UNROLL for (int t = 0; t < T; t++) {
    UNROLL for (int h = 0; h < 2; h++) sums[t][h] = load(from + t * stride + h * kLanes);
  }
}

template <int T>
void store_sums(const F32 (&sums)[T][2], float* to, size_t stride) {
  UNROLL for (int t = 0; t < T; t++) {
    UNROLL for (int h = 0; h < 2; h++) store(to + t * stride + h * kLanes, sums[t][h]);
  }
}

// How far ahead weights are fetched, when memory is the limit.
constexpr int kBytesAhead = 4096;

template <class Block, int kLocality = 3>
[[gnu::always_inline]] inline void fetch_group(const char* from) {
  UNROLL for (size_t at = 0; at < kGroupBytes<Block>; at += kCacheLine) __builtin_prefetch(from + at, 0, kLocality);
}

// All T tokens against `streams` panels that lie `apart` panels from each other.
template <int T, class Block, Reading kReading>
[[gnu::noinline]] void stream_tile(const Matrix& weights, int panel, int apart, int streams, const Buffer& x, int first,
                                   F32 (*__restrict sums)[T][2]) {
  constexpr bool kAhead = kReading != Reading::streams;
  constexpr int kLocality = kReading == Reading::near ? 3 : 2;
  const Inputs inputs(x, first);
  const Block* w = weights.panel<Block>(panel);
  const Floats* row_scales = weights.row_scales<Block>(panel);
  size_t groups = x.groups;
  if constexpr (kAhead) {
    F32 own_sums[T][2];
    load_sums(own_sums, bias_of(weights, panel), 0);
    // With more arithmetic for each group, the processor runs less far ahead by itself.
    auto* ahead = reinterpret_cast<const char*>(w) + (T == 1 ? 1 : 2) * kBytesAhead;
    for (size_t group = 0; group < groups; w++) {
      ROLLED for (int own = 0; own < Block::kGroups; own++, group++, ahead += kGroupBytes<Block>) {
        fetch_group<Block, kLocality>(ahead);
        add_group<T>(*w, own, row_scales, inputs, group, own_sums);
      }
    }
    store_sums(own_sums, reinterpret_cast<float*>(sums), kPanelRows);
  } else {
    for (int s = 0; s < streams; s++) load_sums(sums[s], bias_of(weights, panel + s * apart), 0);
    size_t distance = weights.panel<Block>(panel + apart) - w;
    for (size_t group = 0; group < groups; group++)
      for (int s = 0; s < streams; s++)
        add_group<T>(w[s * distance + group / Block::kGroups], group % Block::kGroups,
                     HasRowScales<Block> ? row_scales + s * apart : nullptr, inputs, group, sums[s]);
  }
}

// One token against one vector of a panel's rows. The compiler drops the other's loads and arithmetic.
template <int kHalf, class Block>
F32 half_tile(const Matrix& weights, int panel, const Buffer& x, int token) {
  F32 sums[1][2];
  load_sums(sums, bias_of(weights, panel), 0);
  const Inputs inputs(x, token);
  const Block* w = weights.panel<Block>(panel);
  const Floats* row_scales = weights.row_scales<Block>(panel);
  for (size_t group = 0, groups = x.groups; group < groups; group++)
    add_group<1>(w[group / Block::kGroups], group % Block::kGroups, row_scales, inputs, group, sums);
  return sums[0][kHalf];
}

// Some tokens, and where their products with one panel go.
struct Destination {
  int first, tokens;
  float* to;
  size_t stride;
};

using PanelKernel = void (*)(const Matrix&, int panel, const Buffer& x, const Destination&);

// A run of one panel's groups, and where the sums go. The first run starts from the bias, and others from `to`.
template <class Block>
struct Span {
  const Block* weights;
  int first_group, groups;
  const float* bias;
  size_t to_stride;
  const Floats* row_scales = nullptr;
};

// T tokens against a span. Fetches `lines` cache lines from `next` on for each group.
template <int T, class Block>
[[gnu::noinline]] void tile(const Span<Block>& span, const Buffer& x, int first, const char* next, int lines,
                            float* to) {
  F32 sums[T][2];
  load_sums(sums, span.first_group ? to : span.bias, span.first_group ? span.to_stride : 0);
  const Inputs inputs(x, first, span.first_group);
  const Block* w = span.weights;
  for (size_t group = 0, groups = span.groups; group < groups; w++) {
    ROLLED for (int own = 0; own < Block::kGroups; own++, group++) {
      for (int line = 0; line < lines; line++, next += kCacheLine) __builtin_prefetch(next);
      add_group<T>(*w, own, span.row_scales, inputs, group, sums);
    }
  }
  store_sums(sums, to, span.to_stride);
}

}  // namespace TOKENMILL
