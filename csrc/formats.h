// How a panel's weights lie in memory. A panel is two vectors of rows, stored as a run of blocks, and a block is one
// or more groups of 32 columns. Each lane belongs to one row, so a product needs no horizontal sum.
//
// A quantized weight is scale x level + offset. Its block gives:
//   kGroups, kBits, kLevels   its size, the width of what `quad` gives, and how a code becomes a level
//   kParts                    scales in a group
//   codes(group)              for the packer
//   quad(group, index, half)  four columns of codes in each lane, as the dot products take them
//   scale(group, part, half), and offset(group, half) or part_offset(group, part, half) if it has one
//   kFields, set(half, field) how many of each of a checkpoint's scaling fields it holds, and where they go
//
// A codebook block gives a whole group at once, with `decode`, and takes its codes with `put`.
#pragma once
#include "basis.h"

namespace TOKENMILL {

constexpr int kPanelRows = 2 * kLanes;
constexpr int kQuads = kGroup / 4;  // A lane of bytes holds four columns.
constexpr int kMaxFields = 4;

enum class Levels {
  plain,      // The code itself.
  less8,      // The code less 8.
  less32,     // The code less 32.
  less_bias,  // The code less kInt8Bias.
};

// The code whose level is zero.
constexpr int zero_code(Levels kind) {
  constexpr int kZeros[] = {0, 8, 32, kInt8Bias};
  return kZeros[int(kind)];
}

// One group. Memory starts as zeros, and `put` is called once for each quad.
template <int Bits>
struct Codes {
  static constexpr int kLow = Bits < 4 ? 2 : 4, kLowBytes = ((1 << kLow) - 1) * 0x01010101;
  static constexpr int kHigh = Bits - kLow, kHighBytes = ((1 << kHigh) - 1) * 0x01010101;
  // Neighbouring quads share each byte of the low bits, the first quad lowest. Vectors of the remaining bits follow.
  U32 words[Bits][2];

  I32 quad(int index, int half) const {
    U32 low = words[index * kLow / 8][half] >> (index * kLow % 8) & kLowBytes;
    if constexpr (kHigh == 0) {
      return I32(low);
    } else {
      U32 high = words[kLow + index * kHigh / 8][half];
      int at = index * kHigh % 8;
      return I32(low | ((at > kLow ? high >> (at - kLow) : high << (kLow - at)) & kHighBytes << kLow));
    }
  }

  void put(int index, int half, U32 quad) {
    words[index * kLow / 8][half] |= (quad & kLowBytes) << (index * kLow % 8);
    if constexpr (kHigh > 0)
      words[kLow + index * kHigh / 8][half] |= (quad >> kLow & kHighBytes) << (index * kHigh % 8);
  }
};

template <>
struct Codes<8> {
  U32 words[kQuads][2];

  I32 quad(int index, int half) const { return I32(words[index][half]); }
  // A checkpoint's codes are plus 128.
  void put(int index, int half, U32 quad) { words[index][half] = kInt8Bias ? quad : quad ^ 0x80808080; }
};

// Two vectors of numbers, one for each row of a panel.
struct Halves {
  uint16_t bits[2][kLanes];

  F32 get(int half) const { return load_half(bits[half]); }
  void set(int half, F32 values) { store_half(bits[half], values); }
};

struct Bytes {
  int8_t bits[2][kLanes];

  F32 get(int half) const { return load_bytes(bits[half]); }
  void set(int half, F32 values) { store_bytes(bits[half], to_int(values)); }
};

// The first vector in the low halves, the second in the high. Cuts off the low bits.
struct BFloats {
  U32 bits;

  F32 get(int half) const { return F32(half ? bits & 0xffff0000 : bits << 16); }
  void set(int half, F32 values) { bits |= half ? U32(values) & 0xffff0000 : U32(values) >> 16; }
};

struct Floats {
  F32 values[2];

  F32 get(int half) const { return values[half]; }
  void set(int half, F32 given) { values[half] = given; }
};

// `Count` whole numbers below 16 for each row.
template <int Count>
struct Nibbles {
  U32 words[Count / 8][2];

  F32 get(int index, int half) const { return to_float(I32(words[index / 8][half] >> (index % 8 * 4) & 15)); }
  void set(int index, int half, F32 values) { words[index / 8][half] |= U32(to_int(values) & 15) << (index % 8 * 4); }
};

// The levels that four-bit codes stand for, each plus `Bias`.
template <int Bias, int... Level>
inline I32 level_of(I32 nibbles) {
  static constexpr uint8_t kTable[16] = {uint8_t(Level + Bias)...};
  return look_up(kTable, nibbles);
}

// Four-bit floats, doubled to make them whole.
template <int Bias>
inline I32 fp4_level(I32 nibbles) {
  return level_of<Bias, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>(nibbles);
}

// The unevenly spaced levels of IQ4_NL and IQ4_XS.
inline I32 iq4_level(I32 nibbles) {
  return level_of<kInt8Bias, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>(nibbles);
}

template <int Bits, int Groups, Levels Kind = Levels::plain>
struct CodeBlock {
  static constexpr int kBits = Bits, kGroups = Groups, kParts = 1;
  static constexpr Levels kLevels = Kind;
};

template <int Bits, Levels Kind, class Scales = Halves>
struct Scaled : CodeBlock<Bits, 1, Kind> {
  static constexpr int kFields[kMaxFields] = {1};
  Codes<Bits> own;
  Scales scales;

  Codes<Bits>& codes(int) { return own; }
  I32 quad(int, int index, int half) const { return own.quad(index, half); }
  F32 scale(int, int, int half) const { return scales.get(half); }
  void set(int half, const auto& field) { scales.set(half, field(0, 0)); }
};

using Int4Block = Scaled<4, Levels::less8>;
using Int8Block = Scaled<8, Levels::less_bias>;

struct Int5Block : Scaled<5, Levels::plain> {
  F32 offset(int, int half) const { return scales.get(half) * -16.f; }
};

// The scale is a power of two, and may lie beyond a half's range.
struct Mxfp4Block : Scaled<4, Levels::less_bias, BFloats> {
  I32 quad(int, int index, int half) const { return fp4_level<kInt8Bias>(own.quad(index, half)); }
};

// Each half of a group has an unsigned E4M3 scale. The second field, a float for each row, lies after the panels.
struct Nvfp4Block : CodeBlock<6, 1, Levels::less32> {
  static constexpr int kParts = 2, kFields[kMaxFields] = {2};
  static constexpr bool kHasRowScales = true;
  // What turns E4M3's exponent into a float's, and E4M3's least normal number.
  static constexpr uint32_t kRebias = 120 << 23;
  static constexpr float kLeastNormal = 0x1p-6f;
  Codes<4> own;
  U32 scales;

  Codes<4>& codes(int) { return own; }
  I32 quad(int, int index, int half) const { return fp4_level<32>(own.quad(index, half)); }
  F32 scale(int, int part, int half) const {
    F32 as_normal = F32(((scales >> (16 * half + 8 * part) & 0x7f) << 20) + kRebias);
    // The second is the less only for a subnormal scale, and is then its value.
    return min(as_normal, as_normal + as_normal - kLeastNormal);
  }
  void set(int half, const auto& field) {
    for (int part = 0; part < kParts; part++) {
      F32 value = field(0, part), as_normal = max(value, (value + kLeastNormal) * 0.5f);
      scales |= ((U32(as_normal) - kRebias) >> 20 & 0x7f) << (16 * half + 8 * part);
    }
  }
};

struct Iq4NlBlock : Scaled<4, Levels::less_bias> {
  I32 quad(int, int index, int half) const { return iq4_level(own.quad(index, half)); }
};

struct Iq4XsBlock : CodeBlock<4, 8, Levels::less_bias> {
  static constexpr int kFields[kMaxFields] = {8, 1};
  Halves unit;
  Bytes scales[8];
  Codes<4> groups[8];

  Codes<4>& codes(int group) { return groups[group]; }
  I32 quad(int group, int index, int half) const { return iq4_level(groups[group].quad(index, half)); }
  F32 scale(int group, int, int half) const { return unit.get(half) * scales[group].get(half); }
  void set(int half, const auto& field) {
    for (int group = 0; group < 8; group++) scales[group].set(half, field(0, group));
    unit.set(half, field(1, 0));
  }
};

// The second field is the offset itself or, if `ZeroPoint`, the code that stands for zero.
template <int Bits, int Groups, bool ZeroPoint>
struct Shifted : CodeBlock<Bits, Groups> {
  static constexpr int kFields[kMaxFields] = {1, 1};
  Halves scales, shifts;
  Codes<Bits> groups[Groups];

  Codes<Bits>& codes(int group) { return groups[group]; }
  I32 quad(int group, int index, int half) const { return groups[group].quad(index, half); }
  F32 scale(int, int, int half) const { return scales.get(half); }
  F32 offset(int, int half) const { return ZeroPoint ? -scales.get(half) * shifts.get(half) : shifts.get(half); }
  void set(int half, const auto& field) { scales.set(half, field(0, 0)), shifts.set(half, field(1, 0)); }
};

// Each group's scale and offset are small whole multiples of the block's.
template <int Bits>
struct Nested : CodeBlock<Bits, 8> {
  static constexpr int kFields[kMaxFields] = {8, 8, 1, 1};
  Halves scale_unit, offset_unit;
  // Processors fetch ahead best what is read strictly in order.
  struct {
    Codes<Bits> codes;
    Bytes scales, offsets;
  } groups[8];

  Codes<Bits>& codes(int group) { return groups[group].codes; }
  I32 quad(int group, int index, int half) const { return groups[group].codes.quad(index, half); }
  F32 scale(int group, int, int half) const { return scale_unit.get(half) * groups[group].scales.get(half); }
  F32 offset(int group, int half) const { return offset_unit.get(half) * groups[group].offsets.get(half); }
  void set(int half, const auto& field) {
    for (int g = 0; g < 8; g++) groups[g].scales.set(half, field(0, g)), groups[g].offsets.set(half, field(1, g));
    scale_unit.set(half, field(2, 0)), offset_unit.set(half, field(3, 0));
  }
};

// The same for each half of a group.
struct Nested2Block : CodeBlock<2, 8> {
  static constexpr int kParts = 2, kFields[kMaxFields] = {16, 16, 1, 1};
  Halves scale_unit, offset_unit;
  Nibbles<16> scales, offsets;
  Codes<2> groups[8];

  Codes<2>& codes(int group) { return groups[group]; }
  I32 quad(int group, int index, int half) const { return groups[group].quad(index, half); }
  F32 scale(int group, int part, int half) const { return scale_unit.get(half) * scales.get(2 * group + part, half); }
  F32 part_offset(int group, int part, int half) const {
    return offset_unit.get(half) * offsets.get(2 * group + part, half);
  }
  void set(int half, const auto& field) {
    for (int part = 0; part < 16; part++) {
      scales.set(part, half, field(0, part));
      offsets.set(part, half, field(1, part));
    }
    scale_unit.set(half, field(2, 0));
    offset_unit.set(half, field(3, 0));
  }
};

// The middle code stands for zero. Each half of a group has a scale that is a small whole multiple of the block's.
template <int Bits>
struct Centred : CodeBlock<6, 8, Levels::less32> {
  static constexpr int kParts = 2, kFields[kMaxFields] = {16, 1};
  static constexpr int kUpTo32 = (32 - (1 << (Bits - 1))) * 0x01010101;
  Halves unit;
  struct {
    Codes<Bits> codes;
    Bytes scales[2];
  } groups[8];

  Codes<Bits>& codes(int group) { return groups[group].codes; }
  I32 quad(int group, int index, int half) const { return groups[group].codes.quad(index, half) + kUpTo32; }
  F32 scale(int group, int part, int half) const { return unit.get(half) * groups[group].scales[part].get(half); }
  void set(int half, const auto& field) {
    for (int part = 0; part < 16; part++) groups[part / 2].scales[part % 2].set(half, field(0, part));
    unit.set(half, field(1, 0));
  }
};

// The runs of four or eight weights that an IQ1, IQ2 or IQ3 type chooses from. A weight is `levels[code + 8 x flag]`.
struct Codebook {
  static constexpr int kMaxEntries = 2048;
  // Columns 0, 2, 1 and 3 take a nibble each, in that order. Columns 4 to 7 take the upper two bits of the same.
  alignas(kCacheLine) uint16_t entries[kMaxEntries];
  uint8_t levels[16];  // Plus kInt8Bias.
};

// Each run of `Width` columns is an index into a codebook. If `Signed`, each weight has a flag, which is its sign.
// If not, the run has one, which moves its levels. A scale is unit x (2 x nibble + 1) / Divisor.
//
// Runs are looked up in pairs, one in each half of a lane, so that a lookup fills the vector.
template <int Width, int IndexBits, int Parts, int Divisor, bool Signed = true>
struct CodebookBlock : CodeBlock<8, 8, Levels::less_bias> {
  static constexpr int kParts = Parts, kFields[kMaxFields] = {8 * Parts, 1};
  static constexpr int kWidth = Width, kEntries = 1 << IndexBits;
  static constexpr int kPairs = kGroup / Width / 2, kRunQuads = Width / 4;
  // A run's bits beyond its first eight, with its flag if it has one.
  static constexpr int kHigh = IndexBits - 8 + !Signed;
  static constexpr uint32_t kCodeBytes = (Width == 4 ? 7 : 3) * 0x01010101, kFlagBytes = 0x08080808;
  Halves unit;
  Nibbles<8 * Parts> scales;
  U32 high[8 * kPairs * kHigh / 16][2];
  // For each group: its runs' low bytes, and then its signs, with bit q of each byte for quad q.
  U32 groups[8][kPairs / 2 + Signed][2];

  F32 scale(int group, int part, int half) const {
    return unit.get(half) * fma(scales.get(group * Parts + part, half), splat(2.f / Divisor), splat(1.f / Divisor));
  }

  U32 runs(int group, int pair, int half) const {
    U32 bits = groups[group][pair / 2][half] >> (pair % 2 * 8) & 0x00ff00ff;
    if constexpr (kHigh > 0) {
      unsigned at = (group * kPairs + pair) * kHigh;
      bits |= (high[at / 16][half] >> (at % 16) << 8) & ((1 << kHigh) - 1) * 0x01000100;
    }
    return bits;
  }

  // Bit 3 of each byte of a quad.
  U32 flags(int group, int index, int half) const {
    if constexpr (Signed) {
      U32 signs = groups[group][kPairs / 2][half];
      return (index > 3 ? signs >> (index - 3) : signs << (3 - index)) & kFlagBytes;
    }
    int run = index / kRunQuads;
    return U32((runs(group, run / 2, half) & kEntries << (run % 2 * 16)) != 0) & kFlagBytes;
  }

  [[gnu::always_inline]] void decode(int group, const Codebook& __restrict codebook,
                                     I32 (&__restrict quads)[kQuads][2]) const {
    U32 entries[2 * kPairs];
    UNROLL for (int at = 0; at < 2 * kPairs; at++) entries[at] = runs(group, at / 2, at % 2);
    look_up_pairs<kEntries>(codebook.entries, entries);
    UNROLL for (int at = 0; at < 2 * kPairs; at++) {
      // Trades the first run's high nibbles for the second's low ones, which spreads each over all four bytes.
      U32 traded = (entries[at] ^ entries[at] >> 12) & 0x0000f0f0;
      U32 spread = entries[at] ^ (traded | traded << 12);
      UNROLL for (int own = 0; own < 2 * kRunQuads; own++) {
        int index = at / 2 * 2 * kRunQuads + own, half = at % 2;
        U32 codes = spread >> (own * 4 / kRunQuads) & kCodeBytes;
        quads[index][half] = look_up(codebook.levels, I32(codes | flags(group, index, half)));
      }
    }
  }

  // A run's first quad has its index in the low 16 bits, and then its flags. Its other quad is empty.
  void put(int group, int index, int half, U32 quad) {
    if (index % kRunQuads) return;
    int run = index / kRunQuads, pair = run / 2, side = run % 2 * 16;
    U32 bits = quad & (kEntries - 1), flags = quad >> 16;
    if constexpr (Signed) {
      for (int c = 0; c < Width; c++)
        groups[group][kPairs / 2][half] |= (flags >> c & 1) << (c % 4 * 8 + index + c / 4);
    } else {
      bits |= (flags & 1) << IndexBits;
    }
    groups[group][pair / 2][half] |= (bits & 0xff) << (side + pair % 2 * 8);
    if constexpr (kHigh > 0) {
      int at = (group * kPairs + pair) * kHigh;
      high[at / 16][half] |= bits >> 8 << (side + at % 16);
    }
  }

  void set(int half, const auto& field) {
    for (int part = 0; part < 8 * Parts; part++) scales.set(part, half, field(0, part));
    unit.set(half, field(1, 0));
  }
};

template <class Numbers>
struct FloatBlock {
  static constexpr int kGroups = 1;
  Numbers columns[kGroup];
};

template <class Block>
concept Quantized = requires { Block::kBits; };
template <class Block>
concept HasOffsets = requires(Block block) { block.offset(0, 0); };
template <class Block>
concept HasPartOffsets = requires(Block block) { block.part_offset(0, 0, 0); };
template <class Block>
concept HasRowScales = Block::kHasRowScales;
template <class Block>
concept HasCodebook = requires { Block::kEntries; };

#define TOKENMILL_FORMATS(X)                  \
  X(int4, Int4Block)                          \
  X(int5, Int5Block)                          \
  X(int8, Int8Block)                          \
  X(int4_offset, Shifted<4, 1, false>)        \
  X(int5_offset, Shifted<5, 1, false>)        \
  X(int4_zero, Shifted<4, 1, true>)           \
  X(int4_zero128, Shifted<4, 4, true>)        \
  X(nested2, Nested2Block)                    \
  X(nested3, Centred<3>)                      \
  X(nested4, Nested<4>)                       \
  X(nested5, Nested<5>)                       \
  X(nested6, Centred<6>)                      \
  X(mxfp4, Mxfp4Block)                        \
  X(nvfp4, Nvfp4Block)                        \
  X(iq4_nl, Iq4NlBlock)                       \
  X(iq4_xs, Iq4XsBlock)                       \
  X(iq3_s, CodebookBlock<4, 9, 1, 1>)         \
  X(iq3_xxs, CodebookBlock<4, 8, 1, 4>)       \
  X(iq2_s, CodebookBlock<8, 10, 2, 8>)        \
  X(iq2_xs, CodebookBlock<8, 9, 2, 8>)        \
  X(iq2_xxs, CodebookBlock<8, 8, 1, 8>)       \
  X(iq1_m, CodebookBlock<8, 11, 2, 8, false>) \
  X(iq1_s, CodebookBlock<8, 11, 1, 8, false>) \
  X(float16, FloatBlock<Halves>)              \
  X(bfloat16, FloatBlock<BFloats>)            \
  X(float32, FloatBlock<Floats>)

enum class Format {
#define X(name, ...) name,
  TOKENMILL_FORMATS(X)
#undef X
};

// Calls body.template operator()<Block>() for the format's type of block.
template <class Body>
inline auto with_block_type(Format format, Body&& body) {
  switch (format) {
#define X(name, ...) \
  case Format::name: \
    return body.template operator()<__VA_ARGS__>();
    TOKENMILL_FORMATS(X)
#undef X
  }
  __builtin_unreachable();
}

inline bool is_quantized(Format format) {
  return with_block_type(format, []<class Block>() { return Quantized<Block>; });
}

inline bool has_codebook(Format format) {
  return with_block_type(format, []<class Block>() { return HasCodebook<Block>; });
}

}  // namespace TOKENMILL
