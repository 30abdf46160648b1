// With few tokens, memory is the limit, and processors differ by a third in which way they read it fastest.
#pragma once
#include <algorithm>

namespace TOKENMILL {

// All give the same bits.
enum class Reading {
  ahead,    // One stream, prefetched into the second-level cache: best on Zen 4.
  streams,  // Several distant streams, left to the hardware's own prefetcher: best on Zen 3.
  near,     // One stream, prefetched into the first-level cache: beats `streams` on Zen 5.
};

// Now and then runs a step another way, and changes over if that keeps beating the step before it.
class ReadingTrial {
 public:
  Reading next() const { return Reading(trying() ? rival() : best_); }

  void record(double seconds) {
    if (trying()) {
      int& lead = leads_[rival()];
      lead = std::max(0, lead + (seconds < previous_ ? 1 : -1));
      if (lead == 3) best_ = rival(), std::ranges::fill(leads_, 0);
      // One that has just won is tried again at once.
      winning_ = lead > 0 && seconds < previous_;
      turn_ += !winning_;
    }
    previous_ = seconds;
    steps_++;
  }

 private:
  bool trying() const { return steps_ % 2 && (winning_ || steps_ < 24 || steps_ % 128 == 1); }
  int rival() const { return (best_ + 1 + turn_ % 2) % 3; }

  unsigned steps_ = 0, turn_ = 0;
  int best_ = 0, leads_[3] = {};
  bool winning_ = false;
  double previous_ = 0;
};

}  // namespace TOKENMILL
