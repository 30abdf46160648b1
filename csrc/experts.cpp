#include "experts.h"

#include <cmath>
#include <utility>

#include "step.h"

namespace TOKENMILL {

void Routing::scatter(Pool& pool, const Buffer& scores, const Router& router, const Buffer& x, Buffer& out) {
  int experts = scores.width, active = router.active;
  active_ = active;
  choices_.resize(out.rows = x.rows * active);
  for_each_row(pool, x.rows, [&](int row, int) {
    const float* score = scores.row(row);
    Choice* best = &choices_[row * active];
    // An insertion sort, which gives distinct experts even if a score is not a number.
    for (int expert = 0; expert < experts; expert++) {
      int at = std::min(expert, active);
      for (; at > 0 && score[expert] > score[best[at - 1].expert]; at--)
        if (at < active) best[at] = best[at - 1];
      if (at < active) best[at].expert = expert;
    }
    float top = score[best[0].expert], chosen = 0, all = 0;
    for (int k = 0; k < active; k++) chosen += best[k].weight = std::exp(score[best[k].expert] - top);
    for (int expert = 0; !router.normalized && expert < experts; expert++) all += std::exp(score[expert] - top);
    for (int k = 0; k < active; k++) best[k].weight /= router.normalized ? chosen : all;
    for (int k = 0; k < active && !router.expert_scales.empty(); k++)
      best[k].weight *= router.expert_scales[best[k].expert];
  });

  ends_.assign(experts, 0);
  for (const Choice& choice : choices_) ends_[choice.expert]++;
  for (int start = 0; int& end : ends_) start += std::exchange(end, start);
  for (Choice& choice : choices_) choice.row = ends_[choice.expert]++;

  for_each_row(pool, x.rows, [&](int row, int) {
    const Choice* own = &choices_[row * active];
    out.put(own[0].row, 0, out.groups, x.row(row));
    for (int k = 1; k < active; k++) std::memcpy(out.row(own[k].row), out.row(own[0].row), out.row_bytes);
  });
}

std::span<const Product> Routing::products(const Matrix& weights) {
  products_.clear();
  for (int expert = 0, start = 0; expert < int(ends_.size()); start = ends_[expert++])
    if (ends_[expert] > start) products_.push_back({&weights, expert, start, ends_[expert] - start, 0});
  return products_;
}

void Routing::gather(Pool& pool, const Buffer& results, Buffer& out) const {
  out.rows = results.rows / active_;
  for_each_row(pool, out.rows, [&](int row, int) {
    for (int i = 0; i < out.groups * kGroup; i += kLanes) {
      F32 sum{};
      for (const Choice& choice : std::span(choices_).subspan(row * active_, active_))
        sum = fma(load(results.row(choice.row) + i), splat(choice.weight), sum);
      store(out.row(row) + i, sum);
    }
  });
}

}  // namespace TOKENMILL
