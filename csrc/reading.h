// With few tokens, memory is the limit, and processors differ by a third in which way they read it fastest.
#pragma once
#include <algorithm>
#include <cstdint>

namespace TOKENMILL {

// All give the same bits.
enum class Reading {
  ahead,    // One stream, prefetched into the second-level cache: best on Zen 4.
  streams,  // Several distant streams, left to the hardware's own prefetcher: best on Zen 3.
  near,     // One stream, prefetched into the first-level cache: best on Zen 5.
  once,     // As `near`, but one token's weights do not stay in the outer caches, so Python's code and data do.
};

// Now and then runs a step another way, and compares it with the step before. One step's time varies by more than
// the best two ways may differ, so it averages, and tries a way more often the closer it is.
class ReadingTrial {
 public:
  Reading best() const { return Reading(best_); }
  Reading next() const { return Reading(next_); }

  void record(double seconds) {
    if (next() == Reading::once) seconds *= 1 - kLaterGain;
    Way& used = ways_[next_];
    used.last_step = ++steps_;
    if (next_ == best_) {
      previous_ = seconds;
      next_ = most_overdue();
      return;
    }
    double excess = std::clamp(2 * (seconds - previous_) / (seconds + previous_ + 1e-12), -kOutlier, kOutlier);
    used.tries = std::min(used.tries + 1, kRemembered);
    used.cost += (ways_[best_].cost + excess - used.cost) / used.tries;
    next_ = best_ = int(std::ranges::min_element(ways_, {}, &Way::cost) - ways_);
  }

 private:
  static constexpr int kWays = 4, kRemembered = 16;
  // What `once` gains by warm caches, between steps and in the next one, as measured on Zen 5. One step's own time
  // does not show it.
  static constexpr double kLaterGain = 0.03;
  static constexpr double kOutlier = 0.2;
  // Once a way is known, trying it costs about one step in this many, or more if it is an outlier.
  static constexpr double kPatience = 800;

  struct Way {
    double cost = 0;  // Only differences count: each is a share of a step's time.
    int tries = 0;
    int64_t last_step = 0;
  };

  int most_overdue() const {
    int chosen = best_;
    double most = 0;
    for (int index = 0; index < kWays; index++) {
      const Way& way = ways_[index];
      double late = steps_ - way.last_step - kPatience * (way.cost - ways_[best_].cost) * way.tries / kRemembered;
      if (late > most) most = late, chosen = index;
    }
    return chosen;
  }

  Way ways_[kWays];
  int64_t steps_ = 0;
  int best_ = 0, next_ = 0;
  double previous_ = 0;
};

}  // namespace TOKENMILL
