// A model's operations, recorded once and replayed in one call a step.
#pragma once
#include <functional>
#include <map>

#include "attention.h"
#include "conv.h"
#include "delta_rule.h"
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

  Program(std::shared_ptr<Pool> pool, std::shared_ptr<KvCache> cache, int tables, int max_tokens, int max_logit_rows);

  void embed(Weights table, Tensor out);
  // As `embed`, but given embeddings replace no row.
  void lookup(Weights table, Tensor out);
  // The next of `Step::looked_up`.
  void looked_up(Tensor out);
  // Those columns of the given embeddings, and zeros for the other rows.
  void image_features(int first, Tensor out);
  void zeros(Tensor out);
  void rope_angles(Rope rope, Tensor out);
  // Also the way to copy a tensor, or to quantize it for another matrix.
  void slice(Tensor x, int first, Tensor out);
  void concat(Tensor a, Tensor b, Tensor out);
  void add(Tensor a, Tensor b, Tensor out);
  void multiply(Tensor a, Tensor b, Tensor out);
  void scale(Tensor x, float factor, Tensor out);
  // In place.
  void softcap(Tensor x, float cap);
  void sigmoid_gate(Tensor x, Tensor gate, Tensor out);
  void norm(Tensor x, Norm norm, Tensor out);
  void activate(Tensor x, UngatedActivation activation, Tensor out);
  void add_norm(Tensor x, Update update, Tensor residual, std::optional<Norm> norm, Tensor out);
  void post_norm(Tensor x, Tensor residual, Norm norm, Tensor out);
  // The outputs of several matrices lie side by side.
  void linear(Tensor x, std::vector<Weights> stack, Tensor out);
  // The three tensors before `out` are scratch, with `active` rows for each of x's.
  void experts(Tensor x, Tensor scores, Router router, Weights gate_up, Weights down, Tensor inputs, Tensor inner,
               Tensor results, Tensor out);
  void rope_and_store(Tensor qkv, Tensor angles, AttentionLayer layer);
  // Reads only the first columns of `queries`.
  void attend(Tensor queries, AttentionLayer layer, Tensor out);
  void causal_conv(Tensor x, ConvLayer layer, Tensor out);
  void delta_rule(Tensor qkvz, Tensor ba, DeltaRuleLayer layer, Tensor out);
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
  void check_state(const Chunk& chunk) const;
  void check_given(const Step& step) const;
  void place(AttentionLayer& layer);
  void place(const ConvLayer& layer);
  int max_rows(const AttentionLayer& layer) const { return layer.logit_rows_only ? max_logit_rows_ : max_tokens_; }
  const Step& rows_for(const AttentionLayer& layer, const Step& step) const {
    return layer.logit_rows_only ? logit_step_ : step;
  }
  void check_passed(int slot, const Buffer& buffer);
  void run_timed(const Step& step);

  std::shared_ptr<Pool> pool_;
  std::shared_ptr<KvCache> cache_;
  int max_tokens_, max_logit_rows_;
  int passed_width_ = 0;
  int passed_slots_ = kPassedSlots;                 // More, if it sends or receives a later one.
  std::vector<std::pair<int, int>> given_columns_;  // The first and the count, for each reader of given embeddings.
  std::vector<int> looked_up_widths_;
  int embedded_tokens_ = std::numeric_limits<int>::max();
  std::vector<int> reach_;  // For each table, the most tokens that any of its layers sees.
  bool causal_ = true, bidirectional_images_ = false;
  size_t own_state_bytes_ = 0, snapshot_bytes_ = 0;
  std::optional<int> logged_drafts_;  // How many the delta rules can take back, if there are any.
  // By query heads, KV heads and head size: for all of a step's rows, and for its logit rows alone.
  std::map<std::tuple<int, int, int>, Attention> attentions_, logit_attentions_;
  bool narrows_ = false;  // Whether any layer needs `logit_step_`.
  Step logit_step_;       // The current step, cut down to its logit rows.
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
