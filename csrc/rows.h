// Operations on each token's row alone.
#pragma once
#include <optional>

#include "matrix.h"
#include "step.h"

namespace TOKENMILL {

// Lets a NaN through to where it is reported, and is never subnormal.
inline F32 sigmoid(F32 x) {
  F32 exponent = x * -kLog2E;
  return 1.f / (1.f + exp2(exponent > 100.f ? splat(100.f) : exponent));
}

struct Norm {
  // RMS norm, or with a bias LayerNorm.
  Norm(std::vector<float> weight, float epsilon, std::vector<float> bias);

  // Both rows hold `width` values and then zeros up to a whole vector.
  void apply(const float* from, float* to) const;

  int width;
  std::vector<float> weight, bias;
  float epsilon;
};

// What happens to a block's output as it joins the residual.
struct Update {
  std::optional<Norm> norm;
  float scale, sum_scale;
};

struct Rope {
  std::vector<float> frequencies;
  float scale;
  std::vector<int> axes;  // Under M-RoPE, the part of a position that each frequency takes. Otherwise empty.
};

// Calls body(row, values) to fill `out.width` floats, and stores those in whichever form `out` holds.
template <class Body>
void map_rows(Pool& pool, int rows, Buffer& out, const Body& body) {
  out.rows = rows;
  for_each_row(pool, rows, [&](int row, int) {
    static thread_local std::vector<float> values;
    values.resize(out.groups * kGroup);
    body(row, values.data());
    std::fill(values.begin() + out.width, values.end(), 0.f);
    out.put(row, 0, out.groups, values.data());
  });
}

// `out.width` columns of x, from `first` on.
void slice(Pool& pool, const Buffer& x, int first, Buffer& out);
void add(Pool& pool, const Buffer& a, const Buffer& b, Buffer& out);
void multiply(Pool& pool, const Buffer& a, const Buffer& b, Buffer& out);
void scale(Pool& pool, const Buffer& x, float factor, Buffer& out);
// x = cap x tanh(x / cap).
void softcap(Pool& pool, Buffer& x, float cap);
// `gate` is as wide as x, or has one column.
void sigmoid_gate(Pool& pool, const Buffer& x, const Buffer& gate, Buffer& out);
// Each run of `norm.width` columns is normed alone.
void norm_rows(Pool& pool, const Buffer& x, const Norm& norm, Buffer& out);
void activate(Pool& pool, const Buffer& x, UngatedActivation activation, Buffer& out);
void lookup(Pool& pool, const Step& step, const Matrix& table, Buffer& out);
// Overwrites the rows that have given embeddings, with their columns from `first` on.
void copy_given(const Step& step, int first, Buffer& out);
void zeros(const Step& step, Buffer& out);
// residual = (residual + scale x norm(x)) x sum_scale, as `update` says; out = norm(residual). Spoils x.
void add_norm(Pool& pool, Buffer& x, const Update& update, Buffer& residual, const std::optional<Norm>& norm,
              Buffer& out);
// residual = out = norm(residual + x).
void post_norm(Pool& pool, const Buffer& x, Buffer& residual, const Norm& norm, Buffer& out);
// Each row holds the cosines and then the sines of position x frequency, times the rope's scale.
void rope_angles(Pool& pool, const Step& step, const Rope& rope, Buffer& out);
void select_logit_rows(const Step& step, const Buffer& x, Buffer& out);

}  // namespace TOKENMILL
