// With few tokens, memory is the limit, and processors differ by a quarter in which way they read it faster.
#pragma once
#include <algorithm>

namespace TOKENMILL {

// Both give the same bits.
enum class Reading {
  ahead,    // One stream with prefetch instructions: best on Zen 5.
  streams,  // Several distant streams, left to the hardware's own prefetcher: best on Zen 3.
};

// Now and then runs a step the other way, and changes over if that keeps beating the step before it.
class ReadingTrial {
 public:
  Reading next() const { return (lead_ < 0) != trying() ? Reading::streams : Reading::ahead; }

  void record(double seconds) {
    if (trying()) lead_ = std::clamp(lead_ + ((seconds < previous_) == (next() == Reading::ahead) ? 1 : -1), -4, 3);
    previous_ = seconds;
    steps_++;
  }

 private:
  bool trying() const { return steps_ % 2 && (steps_ < 16 || steps_ % 128 == 1); }

  unsigned steps_ = 0;
  int lead_ = 0;  // Of `ahead`.
  double previous_ = 0;
};

}  // namespace TOKENMILL
