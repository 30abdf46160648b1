// What the integer kernels of the matrix extensions share. Weights are unpacked into signed levels, so that every
// format needs the same instruction and its sums start at zero. Integer sums are exact, and the scaling is that of
// `add_group`, so the bits are those of `tile`.
#pragma once
#include "extension.h"

namespace TOKENMILL {

// Groups that are unpacked at a time. They stay in the first-level cache.
constexpr int kSignedSpanGroups = 16;

template <Quantized Block>
using SignedGroup = UnpackedGroup<Levels::plain, false, Block::kParts, HasOffsets<Block> || HasPartOffsets<Block>>;

template <Quantized Block>
[[gnu::always_inline]] inline void unpack_signed(const Block& block, int group, const Floats* row_scales,
                                                 const Codebook* codebook, SignedGroup<Block>& __restrict to) {
  using U8 = uint8_t __attribute__((vector_size(4 * kLanes)));
  constexpr uint8_t kZero = zero_code(Block::kLevels);
  constexpr int kFields = sizeof to.fields / sizeof to.fields[0];
  Unpacked<Block> codes;
  unpack(block, group, row_scales, codebook, codes);
  UNROLL for (int half = 0; half < 2; half++) {
    UNROLL for (int q = 0; q < kQuads; q++) to.quads[q][half] = I32(U8(codes.quads[q][half]) - kZero);
    UNROLL for (int field = 0; field < kFields; field++) to.fields[field][half] = codes.fields[field][half];
  }
}

// Adds the integer products `whole` of one part of a group with one token. `sums` is read only if there are offsets.
template <class Group>
[[gnu::always_inline]] inline F32 add_part(F32 out, I32 whole, const Group& w, int part, int half, float x_scale,
                                           const GroupSums& sums) {
  F32 scale = w.scale(0, part, half);
  if constexpr (HasPartOffsets<Group>) {
    F32 shift = w.part_offset(0, part, half) * (-1.f / 32) * to_float(splat(sums.half_offsets[part]));
    return fma(fma(to_float(whole), scale, shift), splat(x_scale), out);
  }
  out = fma(to_float(whole), scale * x_scale, out);
  if constexpr (HasOffsets<Group>) out = fma(w.offset(0, half), splat(sums.total), out);
  return out;
}

// Fetches `bytes` from `next` on in equal shares, so that memory is busy while a kernel computes.
class Prefetcher {
 public:
  Prefetcher(const void* next, int bytes, int shares)
      : next_(static_cast<const char*>(next)), bytes_left_(bytes), lines_(ceil_div(bytes, kCacheLine * shares)) {}

  void fetch_share() {
    for (int line = 0; line < lines_ && bytes_left_ > 0; line++, next_ += kCacheLine, bytes_left_ -= kCacheLine)
      __builtin_prefetch(next_, 0, 2);
  }

 private:
  const char* next_;
  int bytes_left_;
  const int lines_;
};

// `Extension::arrange(group)` may reorder a group's bytes, and `Extension::multiply` takes a span of such groups.
// It calls `fetch_share` for each tile and group.
template <class Extension, Quantized Block>
void multiply_signed(const Matrix& weights, int panel, const Buffer& x, const Destination& out) {
  alignas(kCacheLine) SignedGroup<Block> unpacked[kSignedSpanGroups];
  Span<SignedGroup<Block>> span{unpacked, 0, 0, bias_of(weights, panel), out.stride};
  const Block* packed = weights.panel<Block>(panel);
  const Floats* row_scales = weights.row_scales<Block>(panel);
  int tiles = ceil_div(out.tokens, kExtensionTokens);
  for (; span.first_group < x.groups; span.first_group += kSignedSpanGroups) {
    span.groups = std::min(kSignedSpanGroups, x.groups - span.first_group);
    unsigned group = span.first_group;
    for (int index = 0; index < span.groups; index++, group++) {
      unpack_signed(packed[group / Block::kGroups], group % Block::kGroups, row_scales, weights.codebook.get(),
                    unpacked[index]);
      Extension::arrange(unpacked[index]);
    }
    const char* next = reinterpret_cast<const char*>(packed) + group * kGroupBytes<Block>;
    Extension::multiply(span, x, out, Prefetcher(next, kSignedSpanGroups * kGroupBytes<Block>, tiles * span.groups));
  }
}

}  // namespace TOKENMILL
