// Arm's i8mm. `smmla` multiplies two tokens by two rows of weights, over eight columns.
#include <sys/auxv.h>

#include "signed_groups.h"

namespace TOKENMILL {
namespace {

// Only functions with this mark may use i8mm. A flag for the whole file would also reach the inline functions that
// it shares with the rest of the module.
#ifdef __clang__
#define USES_I8MM [[gnu::target("i8mm")]]
#else
#define USES_I8MM [[gnu::target("+i8mm")]]
#endif

// Adds to the lanes: first token with first row, first with second, second with first, and second with second.
// It is assembly, since Clang 14 has the intrinsic only under that flag.
USES_I8MM inline I32 smmla(I32 sums, I32 two_tokens, I32 two_rows) {
  asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(two_tokens), "w"(two_rows));
  return sums;
}

inline I32 low_halves(I32 a, I32 b) { return I32(vzip1q_s64(int64x2_t(a), int64x2_t(b))); }
inline I32 high_halves(I32 a, I32 b) { return I32(vzip2q_s64(int64x2_t(a), int64x2_t(b))); }

struct I8mm {
  // Two quads of four rows become eight columns of the first two rows, and then of the other two.
  template <class Group>
  static void arrange(Group& group) {
    UNROLL for (int q = 0; q < kQuads; q += 2) {
      UNROLL for (int half = 0; half < 2; half++) {
        I32 left = group.quads[q][half], right = group.quads[q + 1][half];
        group.quads[q][half] = vzip1q_s32(left, right);
        group.quads[q + 1][half] = vzip2q_s32(left, right);
      }
    }
  }

  template <class Group>
  USES_I8MM [[gnu::always_inline]] static void add_pair(const Group& w, const Inputs& inputs, const int* tokens,
                                                        int group, F32 (*out)[2]) {
    constexpr int kPartColumns = kGroup / Group::kParts;
    auto x = [&](int t) -> auto& { return inputs.row<QuantizedGroup>(tokens[t])[group]; };
    UNROLL for (int part = 0; part < Group::kParts; part++) {
      I32 sums[2][2] = {};  // For each half of the panel, and each pair of its rows.
      UNROLL for (int c = part * kPartColumns; c < (part + 1) * kPartColumns; c += 16) {
        I32 first = load<I32>(x(0).values + c), second = load<I32>(x(1).values + c);
        I32 left = low_halves(first, second), right = high_halves(first, second);
        UNROLL for (int half = 0; half < 2; half++) {
          UNROLL for (int pair = 0; pair < 2; pair++) {
            sums[half][pair] = smmla(sums[half][pair], left, w.quads[c / 4 + pair][half]);
            sums[half][pair] = smmla(sums[half][pair], right, w.quads[c / 4 + 2 + pair][half]);
          }
        }
      }
      UNROLL for (int half = 0; half < 2; half++) {
        I32 wholes[2] = {low_halves(sums[half][0], sums[half][1]), high_halves(sums[half][0], sums[half][1])};
        UNROLL for (int t = 0; t < 2; t++) out[t][half] =
            add_part(out[t][half], wholes[t], w, part, half, x(t).scale, inputs.sums(tokens[t])[group]);
      }
    }
  }

  template <class Group>
  USES_I8MM [[gnu::noinline]] static void multiply(const Span<Group>& span, const Buffer& x, const Destination& out,
                                                   Prefetcher prefetcher) {
    const Inputs inputs(x, out.first, span.first_group);
    for (int done = 0; done < out.tokens; done += kExtensionTokens) {
      int tokens[kExtensionTokens];
      F32 sums[kExtensionTokens][2];
      UNROLL for (int t = 0; t < kExtensionTokens; t++) {
        // A short tile repeats its last token.
        tokens[t] = std::min(done + t, out.tokens - 1);
        const float* from = span.first_group ? out.to + tokens[t] * out.stride : span.bias;
        UNROLL for (int half = 0; half < 2; half++) sums[t][half] = load(from + half * kLanes);
      }
      for (int group = 0; group < span.groups; group++) {
        prefetcher.fetch_share();
        UNROLL for (int t = 0; t < kExtensionTokens; t += 2)
            add_pair(span.weights[group], inputs, tokens + t, group, sums + t);
      }
      UNROLL for (int t = 0; t < kExtensionTokens; t++) {
        UNROLL for (int half = 0; half < 2; half++)
            store(out.to + tokens[t] * out.stride + half * kLanes, sums[t][half]);
      }
    }
  }
};

}  // namespace

bool processor_has_extension() {
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack.
  return getauxval(AT_HWCAP2) & kI8mm;
}

int request_extension() { return 0; }

PanelKernel find_extension_kernel(Format format) {
  return with_block_type(format, []<class Block>() -> PanelKernel {
    if constexpr (Quantized<Block>) return multiply_signed<I8mm, Block>;
    return nullptr;
  });
}

}  // namespace TOKENMILL
