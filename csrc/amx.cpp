// Intel's AMX. One instruction multiplies up to 16 tokens by a vector of rows, over a group or a part of one.
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "signed_groups.h"

namespace TOKENMILL {
namespace {

// The instructions are assembly, since GCC 12's intrinsics do not tell the compiler what memory they read. It would
// then be free to drop the stores that fill a tile or its configuration.
template <int kTile>
inline void load_tile(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
inline void store_tile(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
inline void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kSumTile, int kInputTile, int kWeightTile>
inline void dot_signed_bytes() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSumTile), "i"(kInputTile), "i"(kWeightTile));
}

template <int kSumTile, int kInputTile, int kWeightTile>
inline void dot_bfloats() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSumTile), "i"(kInputTile), "i"(kWeightTile));
}

// A float32 is exactly the sum of three bfloat16s.
constexpr int kTerms = 3;
// The first tile register of each role. Sums and weights have one for each half of a panel, and inputs for each term.
constexpr int kSums = 0, kWeights = 2, kInputs = 4;

// Shapes the tile registers while it lives. Releasing them spares each context switch 8 KiB of state.
class TileShapes {
 public:
  TileShapes(int tokens, int input_bytes) {
    struct alignas(kCacheLine) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    auto shape = [&](int first, int count, int rows, int row_bytes) {
      std::fill_n(config.rows + first, count, rows);
      std::fill_n(config.row_bytes + first, count, row_bytes);
    };
    shape(kSums, 2, tokens, sizeof(F32));
    shape(kWeights, 2, input_bytes / 4, sizeof(I32));
    shape(kInputs, kTerms, tokens, input_bytes);
    asm volatile("ldtilecfg %0" ::"m"(config));
  }
  TileShapes(const TileShapes&) = delete;
  ~TileShapes() { asm volatile("tilerelease"); }
};

// Rows of two vectors, one for each half of a panel, fill two tiles.
template <int kFirst, class Vector>
inline void load_halves(const Vector (*rows)[2]) {
  load_tile<kFirst>(&rows[0][0], sizeof *rows);
  load_tile<kFirst + 1>(&rows[0][1], sizeof *rows);
}

template <class Vector>
inline void store_sum_tiles(Vector (*rows)[2]) {
  store_tile<kSums>(&rows[0][0], sizeof *rows);
  store_tile<kSums + 1>(&rows[0][1], sizeof *rows);
}

using TileSums = F32[kExtensionTokens][2];

// The first span starts from the bias.
void read_sums(TileSums& sums, int first_group, const float* bias, const Destination& out, int done, int count) {
  for (int t = 0; t < count; t++)
    std::memcpy(sums[t], first_group ? out.to + (done + t) * out.stride : bias, sizeof sums[t]);
}

void write_sums(const TileSums& sums, const Destination& out, int done, int count) {
  for (int t = 0; t < count; t++) std::memcpy(out.to + (done + t) * out.stride, sums[t], sizeof sums[t]);
}

struct AmxInt8 {
  // Vectors scale a part's products this many parts after the tiles began them, so that neither waits for the other.
  static constexpr int kLag = 2;

  // Quads are already in the order that AMX takes.
  static void arrange(auto&) {}

  template <class Group>
  [[gnu::noinline]] static void multiply(const Span<Group>& span, const Buffer& x, const Destination& out,
                                         Prefetcher prefetcher) {
    constexpr int kParts = Group::kParts;
    const Inputs inputs(x, out.first, span.first_group);
    int tile_tokens = std::min(out.tokens, kExtensionTokens), steps = span.groups * kParts;
    alignas(kCacheLine) TileSums sums;
    alignas(kCacheLine) I32 wholes[kLag][kExtensionTokens][2];
    for (int done = 0; done < out.tokens; done += tile_tokens) {
      int count = std::min(tile_tokens, out.tokens - done);
      // A short last tile starts early, and the products of the tokens that it repeats are ignored.
      int repeated = tile_tokens - count;
      read_sums(sums, span.first_group, span.bias, out, done, count);
      for (int step = 0; step < steps + kLag; step++) {
        if (step < steps) {
          int group = step / kParts, part = step % kParts;
          if (part == 0) prefetcher.fetch_share();
          const QuantizedGroup& first = inputs.row<QuantizedGroup>(done - repeated)[group];
          load_tile<kInputs>(first.values + part * kGroup / kParts, inputs.stride);
          load_halves<kWeights>(span.weights[group].quads + part * kQuads / kParts);
          zero_tile<kSums>();
          zero_tile<kSums + 1>();
          dot_signed_bytes<kSums, kInputs, kWeights>();
          dot_signed_bytes<kSums + 1, kInputs, kWeights + 1>();
        }
        if (step >= kLag) {
          int group = (step - kLag) / kParts, part = (step - kLag) % kParts;
          scale(span.weights[group], group, part, wholes[step % kLag] + repeated, inputs, done, count, sums);
        }
        if (step < steps) store_sum_tiles(wholes[step % kLag]);
      }
      write_sums(sums, out, done, count);
    }
  }

  template <class Group>
  [[gnu::always_inline]] static void scale(const Group& w, int group, int part, const I32 (*wholes)[2],
                                           const Inputs& inputs, int first, int count, F32 (*__restrict sums)[2]) {
    for (int t = 0; t < count; t++) {
      float x_scale = inputs.row<QuantizedGroup>(first + t)[group].scale;
      UNROLL for (int half = 0; half < 2; half++) sums[t][half] =
          add_part(sums[t][half], wholes[t][half], w, part, half, x_scale, inputs.sums(first + t)[group]);
    }
  }
};

template <Quantized Block>
void multiply_int8(const Matrix& weights, int panel, const Buffer& x, const Destination& out) {
  TileShapes shapes(std::min(out.tokens, kExtensionTokens), kGroup / Block::kParts);
  multiply_signed<AmxInt8, Block>(weights, panel, x, out);
}

using BFloatBlock = FloatBlock<BFloats>;
constexpr int kBFloatSpanGroups = 8;
constexpr uint32_t kHighHalf = 0xffff0000;

// AMX takes columns in pairs. Pairing each with the one a vector later needs no shuffle, of weights or of inputs.
void pair_columns(const BFloatBlock& block, U32 (&pairs)[kLanes][2]) {
  UNROLL for (int c = 0; c < kLanes; c++) {
    U32 left = block.columns[c].bits, right = block.columns[c + kLanes].bits;
    pairs[c][0] = (left & ~kHighHalf) | right << 16;
    pairs[c][1] = left >> 16 | (right & kHighHalf);
  }
}

// Splits a group of each token's inputs into terms, and so loses none of their bits.
void split_inputs(const Buffer& x, int first, int count, int group, U32 (&terms)[kTerms][kExtensionTokens]) {
  for (int t = 0; t < count; t++) {
    const float* values = x.row(first + t) + group * kGroup;
    F32 left = load(values), right = load(values + kLanes);
    UNROLL for (int term = 0; term < kTerms; term++) {
      terms[term][t] = U32(left) >> 16 | (U32(right) & kHighHalf);
      left -= F32(U32(left) & kHighHalf);
      right -= F32(U32(right) & kHighHalf);
    }
  }
}

template <int kTerm>
inline void add_term(const U32 (&terms)[kTerms][kExtensionTokens]) {
  load_tile<kInputs + kTerm>(terms[kTerm], sizeof(U32));
  dot_bfloats<kSums, kInputs + kTerm, kWeights>();
  dot_bfloats<kSums + 1, kInputs + kTerm, kWeights + 1>();
}

// AMX rounds in an order of its own, so these bits are not those of `tile`. They do not depend on the batch: each
// token has its own row of a tile, and meets the same instructions in the same order.
void multiply_bfloat16(const Matrix& weights, int panel, const Buffer& x, const Destination& out) {
  int tile_tokens = std::min(out.tokens, kExtensionTokens), tiles = ceil_div(out.tokens, tile_tokens);
  TileShapes shapes(tile_tokens, kGroup * sizeof(uint16_t));
  alignas(kCacheLine) U32 pairs[kBFloatSpanGroups][kLanes][2], terms[2][kTerms][kExtensionTokens];
  // In a short last tile, the spare rows of these and of the terms still hold earlier tokens, and are ignored.
  alignas(kCacheLine) TileSums sums;
  for (int first_group = 0; first_group < x.groups; first_group += kBFloatSpanGroups) {
    const BFloatBlock* blocks = weights.panel<BFloatBlock>(panel) + first_group;
    int groups = std::min(kBFloatSpanGroups, x.groups - first_group);
    for (int group = 0; group < groups; group++) pair_columns(blocks[group], pairs[group]);
    Prefetcher prefetcher(blocks + groups, kBFloatSpanGroups * sizeof(BFloatBlock), tiles * groups);
    for (int done = 0; done < out.tokens; done += tile_tokens) {
      int count = std::min(tile_tokens, out.tokens - done);
      read_sums(sums, first_group, bias_of(weights, panel), out, done, count);
      load_halves<kSums>(sums);
      split_inputs(x, out.first + done, count, first_group, terms[0]);
      for (int group = 0; group < groups; group++) {
        prefetcher.fetch_share();
        // One group ahead, so that the stores are done when a tile loads them.
        if (group + 1 < groups)
          split_inputs(x, out.first + done, count, first_group + group + 1, terms[(group + 1) % 2]);
        load_halves<kWeights>(pairs[group]);
        add_term<0>(terms[group % 2]);
        add_term<1>(terms[group % 2]);
        add_term<2>(terms[group % 2]);
      }
      store_sum_tiles(sums);
      write_sums(sums, out, done, count);
    }
  }
}

}  // namespace

bool processor_has_extension() {
  constexpr unsigned kNeeded = 1 << 22 | 1 << 24 | 1 << 25;  // AMX-BF16, AMX-TILE and AMX-INT8.
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kNeeded) == kNeeded;
}

// Linux kills a process that uses tiles without asking. Its permission covers all threads.
int request_extension() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA.
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) ? errno : 0;
}

PanelKernel find_extension_kernel(Format format) {
  return with_block_type(format, []<class Block>() -> PanelKernel {
    if constexpr (Quantized<Block>) return multiply_int8<Block>;
    return std::is_same_v<Block, BFloatBlock> ? multiply_bfloat16 : nullptr;
  });
}

}  // namespace TOKENMILL
