#include "pool.h"

#include <chrono>

namespace TOKENMILL {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to span the Python between two steps, short enough that an idle engine uses no CPU.
constexpr auto kStayAwake = std::chrono::milliseconds(2);

// Spins for about as long as a stage takes, then offers the core to whoever else wants it, such as HTTP.
template <class Ready>
bool wait_briefly(Ready ready) {
  for (int spin = 0; spin < 512; spin++) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  for (auto end = Clock::now() + kStayAwake; Clock::now() < end; std::this_thread::yield())
    if (ready()) return true;
  return false;
}

}  // namespace

Pool::Pool(int threads) : runs_(threads) {
  try {
    for (int thread = 1; thread < threads; thread++) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  stage_++;
  stage_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::run(int items) {
  unfinished_.store(items, std::memory_order_relaxed);
  for (uint64_t thread = 0, count = threads(); thread < count; thread++) {
    uint64_t first = (items * thread + count - 1) / count, end = (items * (thread + 1) + count - 1) / count;
    runs_[thread].bounds.store(first | end << 32, std::memory_order_release);
  }
  stage_++;
  if (sleepers_) stage_.notify_all();
  work(0);
  double finished = timed_ ? now() : 0;
  while (!wait_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) continue;
  if (timed_) runs_[0].help -= now() - finished;
}

double Pool::help() const {
  double total = 0;
  for (const Run& run : runs_) total += run.help;
  return total;
}

// The body is read only after a claim. The stage cannot end until that claim is reported, so a thread
// that arrives late never calls a stale body.
void Pool::work(int thread) {
  int done = 0;
  double started = thread && timed_ ? now() : 0;
  for (int offset = 0; offset < threads(); offset++) {
    auto& run = runs_[(thread + offset) % threads()].bounds;
    uint64_t bounds = run.load(std::memory_order_relaxed);
    while (uint32_t(bounds) < bounds >> 32) {
      uint64_t rest = offset == 0 ? bounds + 1 : bounds - (uint64_t(1) << 32);
      if (!run.compare_exchange_weak(bounds, rest, std::memory_order_acquire)) continue;
      call_(body_, int(offset == 0 ? uint32_t(bounds) : rest >> 32), thread);
      done++;
      bounds = run.load(std::memory_order_relaxed);
    }
  }
  if (done && started) runs_[thread].help += now() - started;
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  for (uint32_t seen = 0;;) {
    if (!wait_briefly([&] { return stage_.load(std::memory_order_acquire) != seen; })) {
      sleepers_++;
      stage_.wait(seen);
      sleepers_--;
    }
    seen = stage_;
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace TOKENMILL
