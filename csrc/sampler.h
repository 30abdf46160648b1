// Chooses and scores tokens from a row of logits, with no full sort.
#pragma once
#include <cstdint>
#include <utility>
#include <vector>

namespace TOKENMILL {

struct SampleRequest {
  int position = 0;   // Of the token being chosen.
  int given = -1;     // If not negative, score this token and choose nothing.
  int logprobs = -1;  // How many alternatives to report; negative reports no probability at all.
  float temperature = 0, top_p = 1, min_p = 0;
  int top_k = 0;
  float repetition_penalty = 1, presence_penalty = 0, frequency_penalty = 0;
  uint64_t seed = 0;
  std::vector<std::pair<int, float>> bias;
  std::vector<int> banned;
  std::vector<uint32_t> allowed;  // A bit for each token, with any beyond its end banned. Empty allows all.
  // Only for penalties: each distinct token of the prompt and the output, with how often it is in the output.
  std::vector<std::pair<int, int>> seen;
};

struct Candidate {
  float value;
  int token;
};

struct Draw {
  int token = -1;  // Negative if the logits were not finite or every token was banned.
  float logprob = 0;
  std::vector<Candidate> top;
};

// One for each thread. Log probabilities are the model's own, before penalties and temperature.
class Sampler {
 public:
  // `logits` must have room up to a whole vector, and that padding is overwritten.
  Draw draw(float* logits, int vocabulary, const SampleRequest& request);

 private:
  const float* adjust(const float* logits, const SampleRequest& request);
  int choose(const float* logits, const SampleRequest& request);
  void select_top(const float* logits, int count);
  void keep_nucleus(double mass);

  int size_ = 0;
  std::vector<float> adjusted_;
  std::vector<Candidate> candidates_;
};

}  // namespace TOKENMILL
