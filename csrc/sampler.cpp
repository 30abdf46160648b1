#include "sampler.h"

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace TOKENMILL {
namespace {

// A total order, so that ties fall the same way everywhere.
constexpr auto better = [](Candidate a, Candidate b) {
  return a.value > b.value || (a.value == b.value && a.token < b.token);
};

// The SplitMix64 finalizer.
uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

uint64_t mix(uint64_t key, int value) { return scramble(key + (uint64_t(value) + 1) * 0x9e3779b97f4a7c15); }

float highest(const float* values, int size) {
  F32 top = splat(-kInfinity);
  for (int i = 0; i < size; i += kLanes) top = max(top, load(values + i));
  return reduce_max(top);
}

bool all_finite(const float* values, int size) {
  F32 zero{};
  for (int i = 0; i < size; i += kLanes) zero += load(values + i) * 0.f;
  return reduce_sum(zero) == 0;
}

float total_weight(const float* logits, int size, float top, float scale) {
  F32 sum{};
  for (int i = 0; i < size; i += kLanes) sum += exp2((load(logits + i) - top) * scale);
  return reduce_sum(sum);
}

void copy_allowed(const float* logits, int size, const std::vector<uint32_t>& allowed, float* to) {
  U32 bits;
  for (int lane = 0; lane < kLanes; lane++) bits[lane] = 1u << lane;
  for (int i = 0; i < size; i += kLanes) {
    uint32_t word = i / 32 < int(allowed.size()) ? allowed[i / 32] >> i % 32 : 0;
    store(to + i, (bits & word) != 0 ? load(logits + i) : splat(-kInfinity));
  }
}

}  // namespace

Draw Sampler::draw(float* logits, int vocabulary, const SampleRequest& request) {
  size_ = round_up(vocabulary, kLanes);
  std::fill(logits + vocabulary, logits + size_, 0.f);
  if (!all_finite(logits, size_)) return {};
  std::fill(logits + vocabulary, logits + size_, -kInfinity);

  Draw draw;
  draw.token = request.given >= 0 ? request.given : choose(adjust(logits, request), request);
  if (request.logprobs < 0 || draw.token < 0) return draw;
  float top = highest(logits, size_), log_total = std::log(total_weight(logits, size_, top, kLog2E));
  draw.logprob = logits[draw.token] - top - log_total;
  if (request.logprobs > 0) {
    select_top(logits, request.logprobs);
    for (auto [logit, token] : candidates_) draw.top.push_back({logit - top - log_total, token});
  }
  return draw;
}

const float* Sampler::adjust(const float* logits, const SampleRequest& request) {
  if (request.bias.empty() && request.banned.empty() && request.seen.empty() && request.allowed.empty()) return logits;
  adjusted_.resize(size_);
  if (request.allowed.empty())
    std::copy_n(logits, size_, adjusted_.data());
  else
    copy_allowed(logits, size_, request.allowed, adjusted_.data());
  for (auto [token, bias] : request.bias) adjusted_[token] += bias;

  // Repetition counts the prompt too; presence and frequency count only the output.
  for (auto [token, count] : request.seen) {
    float& logit = adjusted_[token];
    logit = logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty;
    if (count) logit -= request.presence_penalty + request.frequency_penalty * count;
  }
  for (int token : request.banned) adjusted_[token] = -kInfinity;
  return adjusted_.data();
}

// Leaves the best `count` in order. Most vectors hold nothing above the running floor and are skipped.
void Sampler::select_top(const float* logits, int count) {
  candidates_.clear();
  float floor = -kInfinity;
  auto trim = [&] {
    std::nth_element(candidates_.begin(), candidates_.begin() + count - 1, candidates_.end(), better);
    candidates_.resize(count);
    floor = candidates_.back().value;
  };
  for (int i = 0; i < size_; i += kLanes) {
    if (!any_greater(load(logits + i), splat(floor))) continue;
    for (int token = i; token < i + kLanes; token++)
      if (logits[token] > floor) candidates_.push_back({logits[token], token});
    if (int(candidates_.size()) >= 2 * count) trim();
  }
  if (int(candidates_.size()) > count) trim();
  std::sort(candidates_.begin(), candidates_.end(), better);
}

// Keeps the fewest of the best candidates whose weights reach `mass`, by bisection.
void Sampler::keep_nucleus(double mass) {
  auto low = candidates_.begin(), high = candidates_.end();
  while (high - low > 1) {
    auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high, better);
    double upper = 0;
    for (auto it = low; it < middle; it++) upper += it->value;
    if (upper >= mass) {
      high = middle;
    } else {
      mass -= upper;
      low = middle;
    }
  }
  candidates_.erase(high, candidates_.end());
}

int Sampler::choose(const float* logits, const SampleRequest& request) {
  if (request.temperature == 0) {
    select_top(logits, 1);
    return candidates_.empty() ? -1 : candidates_[0].token;
  }
  // From here a candidate's value is its weight: its probability over the likeliest token's.
  float scale = kLog2E / request.temperature;
  double total = 0;
  if (request.top_k > 0 && request.top_k < size_) {
    select_top(logits, request.top_k);
    if (candidates_.empty()) return -1;
    float top = candidates_[0].value;
    for (Candidate& candidate : candidates_) candidate.value = exp2(splat((candidate.value - top) * scale))[0];
    std::erase_if(candidates_, [&](Candidate candidate) { return candidate.value < request.min_p; });
    for (Candidate candidate : candidates_) total += candidate.value;
  } else {
    float top = highest(logits, size_);
    if (top == -kInfinity) return -1;
    // Tokens below this hold less than 1 - top_p between them, so none of them is in the nucleus.
    float floor = std::max(request.min_p, (1 - request.top_p) / size_);
    candidates_.clear();
    F32 sum{};
    for (int i = 0; i < size_; i += kLanes) {
      F32 weights = exp2((load(logits + i) - top) * scale);
      sum += weights >= request.min_p ? weights : F32{};
      if (!any_greater(weights, splat(floor / 2))) continue;
      for (int lane = 0; lane < kLanes; lane++)
        if (weights[lane] >= floor) candidates_.push_back({weights[lane], i + lane});
    }
    total = reduce_sum(sum);
  }
  if (request.top_p < 1) keep_nucleus(request.top_p * total);

  // The Gumbel-max draw, as a race: the least exponential noise / weight wins. The noise depends only on
  // (seed, position, token), never on the batch or on the other candidates.
  uint64_t key = mix(request.seed, request.position);
  double best = kInfinity;
  int winner = -1;
  for (auto [weight, token] : candidates_) {
    double uniform = (double(int64_t(mix(key, token) >> 12)) + 0.5) * 0x1p-52;
    // The noise is at least `uniform`, which rules out most tokens without a logarithm.
    if (weight == 0 || uniform >= best * weight) continue;
    double time = -std::log1p(-uniform) / weight;
    if (time < best) best = time, winner = token;
  }
  return winner;
}

}  // namespace TOKENMILL
