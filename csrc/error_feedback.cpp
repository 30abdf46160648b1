// Rounds a row from left to right, and moves the weights that remain to make up for each error.
//
// With D the diagonal, the errors so far matter only through the carry r = F^T e. If the later groups answer as well
// as they can, r costs r^T M r, where M = (I + the sum of their F^T D^-1 F)^-1. So group g has
//   the Hessian   A = D_g + F_g M F_g^T
//   the target    weights - A^-1 F_g M r
// and for the group before it, M becomes M - (F_g M)^T A^-1 F_g M.
#include <bit>

#include "calibration.h"

namespace TOKENMILL {
namespace {

// Scales that are tried side by side, to hide the latency of each column's wait for the one before.
constexpr int kTogether = 4;

F32 inverse_or_zero(F32 v) { return abs(v) > 1e-30f ? 1.f / v : F32{}; }

F32 as_stored(F32 scale) {
  Halves stored;
  stored.set(0, clamp(scale, -kMaxHalf, kMaxHalf));
  return stored.get(0);
}

// Brings one group of F into the matrix's basis, as its inputs are.
void change_basis(const Basis& basis, int group, const float* from, int rank, float* to) {
  for (int index = 0; index < rank; index += kLanes) {
    F32 columns[kGroup];
    for (int c = 0; c < kGroup; c++) columns[c] = load(from + c * rank + index) * basis.scales[group * kGroup + c];
    if (basis.rotated) rotate_vectors(columns);
    for (int c = 0; c < kGroup; c++) store(to + c * rank + index, columns[c]);
  }
}

// The same for D. Rotated, its element (i, j) is element i ^ j of the diagonal's transform.
void change_basis(const Basis& basis, int group, const float* diagonal, double (&to)[kGroup][kGroup]) {
  double scaled[kGroup], transformed[kGroup] = {};
  for (int c = 0; c < kGroup; c++) {
    double scale = basis.scales[group * kGroup + c];
    scaled[c] = diagonal[group * kGroup + c] * scale * scale;
  }
  for (unsigned i = 0; i < kGroup; i++)
    for (unsigned c = 0; c < kGroup; c++) transformed[i] += std::popcount(i & c) % 2 ? -scaled[c] : scaled[c];
  for (int i = 0; i < kGroup; i++)
    for (int j = 0; j < kGroup; j++) to[i][j] = basis.rotated ? transformed[i ^ j] : i == j ? scaled[i] : 0;
}

}  // namespace

// A = L^T diag(weights) L, where L has ones on its diagonal and the couplings below it.
void ErrorFeedback::factorize(double (&hessian)[kGroup][kGroup], GroupLoss& loss) {
  for (int c = kGroup - 1; c >= 0; c--) {
    double pivot = hessian[c][c];
    require(pivot > 0 && pivot < kInfinity, "the inputs' statistics are not positive and finite");
    loss.weights[c] = float(pivot);
    for (int i = 0; i < c; i++) {
      double coupling = hessian[c][i] / pivot;
      loss.couplings[c][i] = float(coupling);
      for (int j = 0; j <= i; j++) hessian[i][j] -= coupling * hessian[c][j];
    }
  }
}

ErrorFeedback::ErrorFeedback(std::shared_ptr<const Basis> basis, const float* diagonal, const float* factors, int rank,
                             int candidates, float lowest_level, float highest_level)
    : basis(basis),
      rank_(rank),
      losses_(basis->scales.size() / kGroup),
      factors_(basis->scales.size() * rank),
      gains_(basis->scales.size() * rank) {
  require(rank >= 0 && rank <= kMaxRank && rank % kGroup == 0, "the rank is invalid");
  require(candidates > 0 && candidates % kTogether == 0, "scales are tried in fours");
  for (int index = 0; index < candidates; index++)
    levels_.push_back(-lowest_level - (highest_level - lowest_level) * index / (candidates - 1));

  AlignedFloats carry_cost(rank * rank);  // M
  for (int index = 0; index < rank; index++) *carry_cost.at(index * rank + index) = 1;
  for (int group = int(losses_.size()) - 1; group >= 0; group--) {
    size_t start = size_t(group) * kGroup * rank;
    float *own = factors_.at(start), *gains = gains_.at(start);
    change_basis(*basis, group, factors + start, rank, own);
    AlignedFloats pulls(kGroup * rank), transposed(rank * kGroup), low_rank(kGroup * kGroup);
    add_product({own, rank, 1}, carry_cost.at(0), pulls.at(0), kGroup, rank, rank);
    for (int c = 0; c < kGroup; c++)
      for (int index = 0; index < rank; index++) *transposed.at(index * kGroup + c) = own[c * rank + index];
    add_product({pulls.at(0), rank, 1}, transposed.at(0), low_rank.at(0), kGroup, rank, kGroup);

    double hessian[kGroup][kGroup];
    change_basis(*basis, group, diagonal, hessian);
    for (int i = 0; i < kGroup; i++)
      for (int j = 0; j < kGroup; j++) hessian[i][j] += *low_rank.at(i * kGroup + j);
    GroupLoss& loss = losses_[group];
    factorize(hessian, loss);

    // gains = -A^-1 pulls, by substitution.
    add_scaled(-1, pulls.at(0), gains, kGroup * rank);
    for (int c = kGroup - 1; c >= 0; c--) {
      for (int j = 0; j < c; j++) add_scaled(-loss.couplings[c][j], gains + c * rank, gains + j * rank, rank);
      for (int index = 0; index < rank; index++) gains[c * rank + index] /= loss.weights[c];
    }
    for (int c = 0; c < kGroup; c++)
      for (int j = 0; j < c; j++) add_scaled(-loss.couplings[c][j], gains + j * rank, gains + c * rank, rank);
    add_product({pulls.at(0), 1, rank}, gains, carry_cost.at(0), rank, kGroup, rank);
  }
}

template <int N>
void ErrorFeedback::try_scales(const GroupLoss& loss, const F32 (&targets)[kGroup], const F32 (&scales)[N],
                               F32 (&errors)[kGroup][N], F32 (&losses)[N]) {
  F32 inverses[N], sums[N] = {};
  UNROLL for (int n = 0; n < N; n++) inverses[n] = inverse_or_zero(scales[n]);
  // Two columns at a time share the loads of earlier errors.
  for (int first = 0; first < kGroup; first += 2) {
    F32 wanted[2][N];
    UNROLL for (int n = 0; n < N; n++) { UNROLL for (int i = 0; i < 2; i++) wanted[i][n] = targets[first + i]; }
    for (int j = 0; j < first; j++) {
      UNROLL for (int i = 0; i < 2; i++) {
        F32 coupling = splat(-loss.couplings[first + i][j]);
        UNROLL for (int n = 0; n < N; n++) wanted[i][n] = fma(coupling, errors[j][n], wanted[i][n]);
      }
    }
    UNROLL for (int i = 0; i < 2; i++) {
      int c = first + i;
      UNROLL for (int n = 0; n < N; n++) {
        if (i) wanted[i][n] = fma(splat(-loss.couplings[c][first]), errors[first][n], wanted[i][n]);
        F32 rounded = round(clamp(wanted[i][n] * inverses[n], -8, 7)) * scales[n];
        F32 miss = rounded - wanted[i][n];
        sums[n] = fma(miss * loss.weights[c], miss, sums[n]);
        errors[c][n] = rounded - targets[c];
      }
    }
  }
  UNROLL for (int n = 0; n < N; n++) losses[n] = sums[n];
}

void ErrorFeedback::round_group(int group, PanelGroup& weights, Carry& carry, F32 (&scales)[2]) const {
  size_t start = size_t(group) * kGroup * rank_;
  auto floats = [](auto& vectors) { return reinterpret_cast<float*>(vectors); };
  PanelGroup moved, total_errors;
  std::memcpy(moved, weights, sizeof moved);
  add_product({gains_.at(start), rank_, 1}, floats(carry.sums), floats(moved), kGroup, rank_, kPanelRows);

  for (int half = 0; half < 2; half++) {
    F32 targets[kGroup], extreme{};
    for (int c = 0; c < kGroup; c++) {
      targets[c] = moved[c][half];
      extreme = abs(targets[c]) > abs(extreme) ? targets[c] : extreme;
    }
    F32 best_scale{}, least_loss = splat(kInfinity), best_errors[kGroup];
    for (int c = 0; c < kGroup; c++) best_errors[c] = -targets[c];
    for (size_t first = 0; first < levels_.size(); first += kTogether) {
      F32 tried[kTogether], errors[kGroup][kTogether], losses[kTogether];
      for (int n = 0; n < kTogether; n++) tried[n] = as_stored(extreme / levels_[first + n]);
      try_scales(losses_[group], targets, tried, errors, losses);
      for (int n = 0; n < kTogether; n++) {
        auto is_better = losses[n] < least_loss;
        least_loss = is_better ? losses[n] : least_loss;
        best_scale = is_better ? tried[n] : best_scale;
        UNROLL for (int c = 0; c < kGroup; c++) best_errors[c] = is_better ? errors[c][n] : best_errors[c];
      }
    }
    scales[half] = best_scale;
    for (int c = 0; c < kGroup; c++) {
      F32 rounded = targets[c] + best_errors[c];
      total_errors[c][half] = rounded - weights[c][half];
      weights[c][half] = rounded;
    }
  }
  add_product({factors_.at(start), 1, rank_}, floats(total_errors), floats(carry.sums), rank_, kGroup, kPanelRows);
}

}  // namespace TOKENMILL
