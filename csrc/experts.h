// Sends each token to a few experts. Tokens are grouped by expert, so each one's weights are read once a step.
#pragma once
#include "matrix.h"

namespace TOKENMILL {

// A row goes to its `active` best experts, weighted by a softmax over them if `normalized`, and else over all.
struct Router {
  int active;
  bool normalized;
  std::vector<float> expert_scales;  // Multiply the weights last. Or empty.
};

class Routing {
 public:
  // Chooses each row's experts, and copies the row to its place among each one's inputs.
  void scatter(Pool& pool, const Buffer& scores, const Router& router, const Buffer& x, Buffer& out);

  // One for each expert that has tokens.
  std::span<const Product> products(const Matrix& weights);

  // Adds up each token's results, best expert first, so that its bits do not depend on the other tokens.
  void gather(Pool& pool, const Buffer& results, Buffer& out) const;

 private:
  struct Choice {
    int expert, row;
    float weight;
  };

  int active_ = 1;
  std::vector<Choice> choices_;  // `active_` for each token.
  std::vector<int> ends_;        // Of each expert's rows.
  std::vector<Product> products_;
};

}  // namespace TOKENMILL
