// A model's operations, recorded once and replayed in one call a step.
#pragma once
#include <functional>

#include "attention.h"
#include "experts.h"
#include "sampler.h"

namespace TOKENMILL {

// What an operation must at least read from memory and multiply.
struct Work {
  double bytes = 0, macs = 0;
};

struct Operation {
  std::string name;
  std::function<void(const Step&)> run;
  std::function<Work(const Step&)> work = [](const Step&) { return Work{}; };
  const char* arithmetic = "";  // The ceiling that bounds its multiplies.
};

struct Timing {
  double start, seconds;
  double waiting;  // The part of `seconds` in which the average thread had nothing to do.
  Work work;
  double items;  // The most threads that its first and main stage could have kept busy.
};

// Recording checks that shapes agree, and running checks every index, so no caller can make a kernel
// touch memory that it does not own.
class Program {
 public:
  using Tensor = std::shared_ptr<Buffer>;
  using Weights = std::shared_ptr<Matrix>;
  using Layer = std::shared_ptr<AttentionLayer>;

  Program(std::shared_ptr<Pool> pool, std::shared_ptr<KvCache> cache, int tables, int query_heads, int max_tokens,
          int max_logit_rows);

  void embed(Weights table, Tensor out);
  void zeros(Tensor out);
  void rope_angles(std::vector<float> frequencies, float scale, Tensor out);
  void add_norm(Tensor x, std::optional<Norm> first, float scale, Tensor residual, Norm norm, Tensor out);
  void post_norm(Tensor x, Tensor residual, Norm norm, Tensor out);
  // The outputs of several matrices lie side by side.
  void linear(Tensor x, std::vector<Weights> stack, Tensor out);
  // The three tensors before `out` are scratch, with `active` rows for each of x's.
  void experts(Tensor x, Tensor scores, int active, bool normalized, Weights gate_up, Weights down, Tensor inputs,
               Tensor inner, Tensor results, Tensor out);
  void attention(Tensor qkv, Tensor angles, Layer layer, Tensor out);
  void select_logit_rows(Tensor x, Tensor out);
  // A pipeline's stages pass two tensors on, in `Step::passed`. Only the last stage samples.
  void receive(int slot, Tensor out);
  void send(int slot, Tensor x);
  void sample(Tensor logits);

  // Returns a draw for each logit row.
  const std::vector<Draw>& run(const Step& step);

  int tables() const { return int(reach_.size()); }
  const Buffer& logits() const;
  Reading reading() const { return reading_; }

  // From here on, each step leaves a timing for each of these operations, and the calling thread's CPU time.
  const std::vector<Operation>& start_timing();
  const std::vector<Timing>& timings() const { return timings_; }
  double cpu_seconds() const { return cpu_seconds_; }

 private:
  void check(const Step& step) const;
  void check_passed(int slot, const Buffer& buffer);
  void run_timed(const Step& step);

  std::shared_ptr<Pool> pool_;
  std::shared_ptr<KvCache> cache_;
  int query_heads_, max_tokens_, max_logit_rows_;
  int passed_width_ = 0, embedded_width_ = 0;
  int embedded_tokens_ = std::numeric_limits<int>::max();
  std::vector<int> reach_;  // For each table, the most tokens that any of its layers sees.
  bool causal_ = true;
  Attention attention_;
  Routing routing_;
  std::vector<Sampler> samplers_;
  std::vector<Operation> operations_;
  ReadingTrial trials_[kTileTokens + 1];  // For each number of tokens.
  Reading reading_ = Reading::ahead;
  Tensor logits_;
  std::vector<Draw> draws_;
  std::vector<Timing> timings_;
  double cpu_seconds_ = 0;
};

void check_tokens(const SampleRequest& request, int vocabulary);

}  // namespace TOKENMILL
