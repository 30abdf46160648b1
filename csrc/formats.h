// How a panel's weights lie in memory. A panel is two vectors of rows, stored as a run of blocks, and a block is one
// or more groups of 32 columns. Each lane belongs to one row, so a product needs no horizontal sum.
//
// A quantized weight is scale x level + offset. Its block gives:
//   kGroups, kBits, kLevels   its size, a code's width, and how a code becomes a level
//   kParts                    scales in a group
//   codes(group)              for the packer
//   quad(group, index, half)  four columns of codes in each lane, as the dot products take them
//   scale(group, part, half), and offset(group, half) if it has one
//   kFields, set(half, field) how many of each of a checkpoint's scaling fields it holds, and where they go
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

// One group. Memory starts as zeros, and `put` is called once for each quad.
template <int Bits>
struct Codes {
  static constexpr int kHigh = Bits - 4, kHighBytes = ((1 << kHigh) - 1) * 0x01010101;
  // The low four bits of an even quad are in the low nibbles, and the next quad's in the high ones. Vectors of
  // the remaining bits follow.
  U32 words[Bits][2];

  I32 quad(int index, int half) const {
    U32 low = words[index / 2][half] >> (index % 2 * 4) & 0x0f0f0f0f;
    if constexpr (kHigh == 0) {
      return I32(low);
    } else {
      U32 high = words[4 + index * kHigh / 8][half];
      int at = index * kHigh % 8;
      return I32(low | ((at > 4 ? high >> (at - 4) : high << (4 - at)) & kHighBytes << 4));
    }
  }

  void put(int index, int half, U32 quad) {
    words[index / 2][half] |= (quad & 0x0f0f0f0f) << (index % 2 * 4);
    if constexpr (kHigh > 0) words[4 + index * kHigh / 8][half] |= (quad >> 4 & kHighBytes) << (index * kHigh % 8);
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

// Four-bit floats, doubled to make them whole. The scale is a power of two, and may lie beyond a half's range.
struct Mxfp4Block : Scaled<4, Levels::less_bias, BFloats> {
  I32 quad(int, int index, int half) const {
    constexpr auto b = [](int level) { return uint8_t(level + kInt8Bias); };
    static constexpr uint8_t kTable[16] = {b(0), b(1),  b(2),  b(3),  b(4),  b(6),  b(8),  b(12),
                                           b(0), b(-1), b(-2), b(-3), b(-4), b(-6), b(-8), b(-12)};
    return look_up(kTable, own.quad(index, half));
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

struct Nested6Block : CodeBlock<6, 8, Levels::less32> {
  static constexpr int kParts = 2, kFields[kMaxFields] = {16, 1};
  Halves unit;
  struct {
    Codes<6> codes;
    Bytes scales[2];
  } groups[8];

  Codes<6>& codes(int group) { return groups[group].codes; }
  I32 quad(int group, int index, int half) const { return groups[group].codes.quad(index, half); }
  F32 scale(int group, int part, int half) const { return unit.get(half) * groups[group].scales[part].get(half); }
  void set(int half, const auto& field) {
    for (int part = 0; part < 16; part++) groups[part / 2].scales[part % 2].set(half, field(0, part));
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

#define TOKENMILL_FORMATS(X)           \
  X(int4, Int4Block)                   \
  X(int5, Int5Block)                   \
  X(int8, Int8Block)                   \
  X(int4_offset, Shifted<4, 1, false>) \
  X(int5_offset, Shifted<5, 1, false>) \
  X(int4_zero, Shifted<4, 1, true>)    \
  X(int4_zero128, Shifted<4, 4, true>) \
  X(nested4, Nested<4>)                \
  X(nested5, Nested<5>)                \
  X(nested6, Nested6Block)             \
  X(mxfp4, Mxfp4Block)                 \
  X(float16, FloatBlock<Halves>)       \
  X(bfloat16, FloatBlock<BFloats>)     \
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

}  // namespace TOKENMILL
