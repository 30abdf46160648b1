// Operations on each token's row alone.
#pragma once
#include <optional>

#include "matrix.h"
#include "step.h"

namespace TOKENMILL {

struct Norm {
  // RMS norm, or with a bias LayerNorm.
  Norm(std::vector<float> weight, float epsilon, std::vector<float> bias);

  // Both rows hold `width` values and then zeros up to a whole vector.
  void apply(const float* from, float* to) const;

  int width;
  std::vector<float> weight, bias;
  float epsilon;
};

void embed(Pool& pool, const Step& step, const Matrix& table, Buffer& out);
void zeros(const Step& step, Buffer& out);
// residual += scale x first(x); out = norm(residual). Spoils x.
void add_norm(Pool& pool, Buffer& x, const std::optional<Norm>& first, float scale, Buffer& residual, const Norm& norm,
              Buffer& out);
// residual = out = norm(residual + x).
void post_norm(Pool& pool, const Buffer& x, Buffer& residual, const Norm& norm, Buffer& out);
// Each row holds the cosines and then the sines of position x frequency, times `scale`.
void rope_angles(Pool& pool, const Step& step, const std::vector<float>& frequencies, float scale, Buffer& out);
void select_logit_rows(const Step& step, const Buffer& x, Buffer& out);

}  // namespace TOKENMILL
