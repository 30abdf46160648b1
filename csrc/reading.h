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
};

// Now and then runs a step another way, and compares it with the step before. One step's time varies by more than
// the best two ways may differ, so it averages, and tries a way more often the closer it is.
class ReadingTrial {
 public:
  Reading best() const { return Reading(best_); }
  Reading next() const { return Reading(next_); }

  void record(double seconds) {
    Way& used = ways_[next_];
    used.last_step = ++steps_;
    if (next_ == best_) {
      previous_ = seconds;
      next_ = most_overdue();
      return;
    }
    double excess = std::clamp(2 * (seconds - previous_) / (seconds + previous_ + 1e-12), -kOutlier, kOutlier);
    double lost_steps = seconds / (previous_ + 1e-12) - 1;
    used.lost_steps = std::min(lost_steps, used.last_lost_steps);
    used.last_lost_steps = std::min(lost_steps, kMaxLostSteps);
    used.tries = std::min(used.tries + 1, kRemembered);
    used.cost += (ways_[best_].cost + excess - used.cost) / used.tries;
    next_ = best_ = int(std::ranges::min_element(ways_, {}, &Way::cost) - ways_);
  }

 private:
  static constexpr int kWays = 3, kRemembered = 16;
  static constexpr double kOutlier = 0.2;
  // Once a way is known, trying it costs about one step in this many.
  static constexpr double kPatience = 800;
  // A way can be several times slower, which its clamped cost does not show. For each step that a try loses, it waits
  // this many for each try so far, and at most `kPatience`.
  static constexpr double kStepsPerLostStep = 100;
  // Less may be noise, and more an interruption.
  static constexpr double kMinLostSteps = 0.75, kMaxLostSteps = 3;

  struct Way {
    double cost = 0;        // Only differences count: each is a share of a step's time.
    double lost_steps = 0;  // The less of its last two tries', since one may have been interrupted.
    double last_lost_steps = kMaxLostSteps;
    int tries = 0;
    int64_t last_step = 0;
  };

  int most_overdue() const {
    int chosen = best_;
    double most = 0;
    for (int index = 0; index < kWays; index++) {
      const Way& way = ways_[index];
      double wait = kPatience * (way.cost - ways_[best_].cost) * way.tries / kRemembered;
      if (way.lost_steps > kMinLostSteps)
        wait = std::max(wait, way.lost_steps * std::min(kStepsPerLostStep * way.tries, kPatience));
      double late = steps_ - way.last_step - wait;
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
