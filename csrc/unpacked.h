// Weights spread to a byte each, with their scales as floats. Many tokens then share the work of decoding a group,
// and formats share their tiles. The arithmetic is that of the packed block, so the bits are too.
#pragma once
#include "matrix.h"

namespace TOKENMILL {

// Whether a format can use `dot_int4`. Half a group leaves room for one more bit.
template <Quantized Block>
constexpr bool kIsNarrow = Block::kLevels != Levels::less_bias && Block::kBits - Block::kParts < kNarrowBits;

template <Levels Kind, bool Narrow, int Parts, bool Offsets>
struct UnpackedGroup : CodeBlock<Narrow ? 4 : 8, 1, Kind> {
  static constexpr int kParts = Parts;
  I32 quads[kQuads][2];
  F32 fields[Parts * (1 + Offsets)][2];  // The scales, and then any offsets.

  I32 quad(int, int index, int half) const { return quads[index][half]; }
  F32 scale(int, int part, int half) const { return fields[part][half]; }
  F32 offset(int, int half) const
    requires(Offsets && Parts == 1)
  {
    return fields[1][half];
  }
  F32 part_offset(int, int part, int half) const
    requires(Offsets && Parts == 2)
  {
    return fields[Parts + part][half];
  }
};

template <Quantized Block>
using Unpacked =
    UnpackedGroup<Block::kLevels, kIsNarrow<Block>, Block::kParts, HasOffsets<Block> || HasPartOffsets<Block>>;

template <Quantized Block>
[[gnu::always_inline]] inline F32 scale_of(const Block& block, const Floats* row_scales, int group, int part,
                                           int half) {
  F32 scale = block.scale(group, part, half);
  if constexpr (HasRowScales<Block>) scale *= row_scales->get(half);
  return scale;
}

// `group` counts from the start of the block.
template <Quantized Block>
[[gnu::always_inline]] inline void unpack(const Block& block, int group, const Floats* row_scales,
                                          const Codebook* codebook, Unpacked<Block>& __restrict to) {
  if constexpr (HasCodebook<Block>) block.decode(group, *codebook, to.quads);
  UNROLL for (int half = 0; half < 2; half++) {
    if constexpr (!HasCodebook<Block>) {
      UNROLL for (int q = 0; q < kQuads; q++) to.quads[q][half] = block.quad(group, q, half);
    }
    UNROLL for (int part = 0; part < Block::kParts; part++) {
      to.fields[part][half] = scale_of(block, row_scales, group, part, half);
      if constexpr (HasOffsets<Block>) to.fields[1][half] = block.offset(group, half);
      if constexpr (HasPartOffsets<Block>) to.fields[Block::kParts + part][half] = block.part_offset(group, part, half);
    }
  }
}

}  // namespace TOKENMILL
