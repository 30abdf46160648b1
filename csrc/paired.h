// Winograd's inner product, for four-bit weights. It trades multiplications for additions:
//
//   (w1 + x2) (w2 + x1) = w1 x1 + w2 x2 + w1 w2 + x1 x2
//
// so one dot product does the work of two. The last two terms belong to a row alone and to a token alone, and are
// computed once. Sums are exact, so the bits are those of any other tile. A quad of the first half of a group is paired
// with the same quad of the second.
#pragma once
#include "unpacked.h"

namespace TOKENMILL {

// A level plus an input must fit a byte.
template <class Block>
concept Pairable = kQuadPairs > 0 && Block::kBits == 4 && Block::kParts == 1 &&
                   (Block::kLevels == Levels::plain || Block::kLevels == Levels::less8);

// Whether a format's inputs keep within kPairedLevels. Formats that cannot be paired share inputs with those that can,
// so all do, but for int8: only its weights are fine enough for the coarser inputs to show.
inline bool takes_paired_inputs(Format format) { return kQuadPairs && is_quantized(format) && format != Format::int8; }

// Zen adds on four pipes and multiplies on two. Intel's cores do both on the same two, and would lose.
inline bool pairing_pays() {
#ifdef __AVX512F__
  return __builtin_cpu_is("amd");
#else
  return true;  // Under emulation.
#endif
}

inline I32 add_bytes(I32 a, I32 b) {
  using U8 = uint8_t __attribute__((vector_size(sizeof(I32))));
  return I32(U8(a) + U8(b));
}

template <class Group>
struct PairedGroup : Group {
  // Sums start at the bits of kRounder, so they are floats too. Subtracting this both corrects and converts them.
  F32 row_terms[2];

  // Turns codes into the two factors' levels. The first factor is unsigned, so it is plus 128.
  [[gnu::always_inline]] void pair() {
    UNROLL for (int half = 0; half < 2; half++) {
      I32 sum = I32(splat(kRounder));
      UNROLL for (int q = 0; q < kQuadPairs; q++) {
        auto &first = this->quads[q][half], &second = this->quads[q + kQuads / 2][half];
        first = add_bytes(first, splat(0x78787878));
        second = add_bytes(second, splat(int32_t(0xf8f8f8f8)));
        sum = dot_int8(sum, first, second);
      }
      row_terms[half] = F32(sum);
    }
  }
};

template <class Group>
concept IsPaired = requires(Group group) { group.row_terms; };

}  // namespace TOKENMILL
