// Decodes a group of weights into registers, and passes all tokens over it. For too few tokens to repay unpacking a
// panel to memory, it is the fastest way: each group is decoded once, and weights stream in at an even pace.
#pragma once
#include "tiles.h"

namespace TOKENMILL {

// A group takes 22 registers. AVX2 has too few, and NEON needs its own for activations.
constexpr bool kHoldsGroups = kLanes == 16;
// From here on unpacking is faster, since a tile reads its tokens' activations in order.
constexpr int kMaxHeldTokens = 63;

// Adds to T tokens' sums, and moves `inputs` on to the next token.
template <int T, class Group>
[[gnu::always_inline]] inline void add_held(const Group& held, Inputs& inputs, size_t group, F32 (*sums)[2]) {
  F32 own[T][2];
  UNROLL for (int t = 0; t < T; t++) { UNROLL for (int h = 0; h < 2; h++) own[t][h] = sums[t][h]; }
  add_group<T>(held, 0, nullptr, inputs, group, own);
  UNROLL for (int t = 0; t < T; t++) { UNROLL for (int h = 0; h < 2; h++) sums[t][h] = own[t][h]; }
  inputs.skip(T);
}

template <class Block, class Group>
void multiply_held(const Matrix& weights, int panel, const Buffer& x, const Destination& out) {
  const int tokens = out.tokens;
  F32 sums[kMaxHeldTokens][2];
  const float* bias = bias_of(weights, panel);
  for (int t = 0; t < tokens; t++) std::memcpy(sums[t], bias, sizeof sums[t]);
  const Block* w = weights.panel<Block>(panel);
  const Floats* row_scales = weights.row_scales<Block>(panel);
  const Codebook* codebook = weights.codebook.get();
  const Inputs first_inputs(x, out.first);
  auto* ahead = reinterpret_cast<const char*>(w) + 2 * kBytesAhead;
  for (size_t group = 0, groups = x.groups; group < groups; w++) {
    ROLLED for (int own = 0; own < Block::kGroups; own++, group++, ahead += kGroupBytes<Block>) {
      fetch_group<Block>(ahead);
      Group held;
      unpack(*w, own, row_scales, codebook, held);
      if constexpr (IsPaired<Group>) held.pair();
      Inputs inputs = first_inputs;
      int done = 0;
      ROLLED for (; done + 2 <= tokens; done += 2) add_held<2>(held, inputs, group, sums + done);
      if (done < tokens) add_held<1>(held, inputs, group, sums + done);
    }
  }
  for (int t = 0; t < tokens; t++) std::memcpy(out.to + t * out.stride, sums[t], sizeof sums[t]);
}

}  // namespace TOKENMILL
