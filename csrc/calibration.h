// Calibrated int4: what a matrix's inputs are like, and rounding whose errors cancel on such inputs.
//
// A row's rounding errors e change its output by e.x, so the loss is e^T H e, with H the mean of x x^T. H is taken
// to be a diagonal plus F F^T, for a thin F. Error feedback, as in GPTQ, then costs twice F's rank for each weight,
// where a full H would cost half the matrix's width.
#pragma once
#include "matrix.h"
#include "small_matmul.h"

namespace TOKENMILL {

constexpr int kMaxRank = 256;

// Writes a row as floats in the checkpoint's basis, in whole groups.
void read_groups(const Buffer& x, int row, int first_group, int groups, float* to);

// For some rows of `x`, fills the diagonal of H, and F as [column][rank], both in whole groups of columns.
// A row counts as if its squared norm were at most `cap` times the median. The rank is a multiple of 32, or 0.
void measure_inputs(Pool& pool, const Buffer& x, int first_row, int rows, float cap, int rank, int iterations,
                    float* mean_squares, float* factors);

// One group of a panel: [column][half].
using PanelGroup = F32[kGroup][2];

class ErrorFeedback {
 public:
  // H is diag(`diagonal`) + F F^T, in the checkpoint's basis. Each group tries `candidates` scales, in fours, which
  // map its extreme weight to between -`lowest_level` and -`highest_level`.
  ErrorFeedback(std::shared_ptr<const Basis> basis, const float* diagonal, const float* factors, int rank,
                int candidates, float lowest_level, float highest_level);

  // F^T e, over the groups of a panel that have been rounded.
  struct Carry {
    F32 sums[kMaxRank][2] = {};
  };

  // Replaces weights by multiples of `scales`, from -8 to 7. A panel's groups must come in order.
  void round_group(int group, PanelGroup& weights, Carry& carry, F32 (&scales)[2]) const;

  const std::shared_ptr<const Basis> basis;

 private:
  // With the later groups free to make up for it, a group's loss is the sum of weights[c] x miss[c]^2, where
  // miss[c] = e[c] + the sum over j < c of couplings[c][j] x e[j].
  struct GroupLoss {
    float couplings[kGroup][kGroup], weights[kGroup];
  };

  template <int N>
  static void try_scales(const GroupLoss& loss, const F32 (&targets)[kGroup], const F32 (&scales)[N],
                         F32 (&errors)[kGroup][N], F32 (&losses)[N]);
  static void factorize(double (&hessian)[kGroup][kGroup], GroupLoss& loss);

  int rank_;
  std::vector<float> levels_;
  std::vector<GroupLoss> losses_;
  // Both are [column][rank]: F in the matrix's basis, and what a carry adds to each weight.
  AlignedFloats factors_, gains_;
};

// As `Matrix::pack`, from floats to int4.
void pack_calibrated(Matrix& matrix, Pool& pool, int copy, int first_band, const std::vector<Source>& sources,
                     const ErrorFeedback& feedback);

}  // namespace TOKENMILL
