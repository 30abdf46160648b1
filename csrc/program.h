// A model's operations, recorded once and replayed in one call a step.
#pragma once
#include <functional>

#include "attention.h"
#include "sampler.h"

namespace TOKENMILL {

// Recording checks that shapes agree, and running checks every index, so no caller can make a kernel
// touch memory that it does not own.
class Program {
 public:
  using Tensor = std::shared_ptr<Buffer>;
  using Weights = std::shared_ptr<Matrix>;
  using Layer = std::shared_ptr<AttentionLayer>;

  Program(std::shared_ptr<Pool> pool, std::shared_ptr<KvCache> cache, int query_heads, int max_tokens,
          int max_logit_rows);

  void embed(Weights table, Tensor out);
  void zeros(Tensor out);
  void rope_angles(std::vector<float> frequencies, float scale, Tensor out);
  void add_norm(Tensor x, Tensor residual, Norm norm, Tensor out);
  void linear(Tensor x, Weights weights, Tensor out);
  void attention(Tensor qkv, Tensor angles, Layer layer, Tensor out);
  void select_logit_rows(Tensor x, Tensor out);
  void set_logits(Tensor logits);

  // Takes a request for each logit row.
  std::vector<Draw> run(const Step& step, const std::vector<SampleRequest>& requests);

  const Buffer& logits() const;

 private:
  void check(const Step& step, const std::vector<SampleRequest>& requests) const;

  std::shared_ptr<Pool> pool_;
  std::shared_ptr<KvCache> cache_;
  int query_heads_, max_tokens_, max_logit_rows_;
  int embedded_tokens_ = std::numeric_limits<int>::max();
  Attention attention_;
  std::vector<Sampler> samplers_;
  std::vector<std::function<void(const Step&)>> operations_;
  Tensor logits_;
};

void check_tokens(const SampleRequest& request, int vocabulary);

}  // namespace TOKENMILL
