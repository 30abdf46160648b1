#include "pool.h"

#include <chrono>
#include <numeric>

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

// Where the items of the thread at `index` start, when `count` are divided among `threads`.
int boundary(int64_t count, int index, int threads) { return int((count * index + threads - 1) / threads); }

}  // namespace

Pool::Pool(const std::vector<int>& node_threads) : runs_(std::reduce(node_threads.begin(), node_threads.end())) {
  for (int count : node_threads) {
    int first = int(node_of_.size());
    node_of_.insert(node_of_.end(), count, nodes());
    node_threads_.push_back({first, first + count});
  }
  try {
    for (int thread = 1; thread < threads(); thread++) workers_.emplace_back(&Pool::serve, this, thread);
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

Share Pool::share(int node, int count) const {
  Share own = node_threads_[node];
  return {boundary(count, own.first, threads()), boundary(count, own.end, threads())};
}

int Pool::victim(int thread, int turn) const {
  Share own = node_threads_[node_of_[thread]];
  int place = thread - own.first + turn;
  if (turn < own.size()) return own.first + place % own.size();
  // Neighbours start on different threads of the other nodes.
  return (own.end + (place - own.size()) % (threads() - own.size())) % threads();
}

void Pool::deal(Share items, Share threads) {
  for (int index = 0; index < threads.size(); index++) {
    uint64_t first = items.first + boundary(items.size(), index, threads.size());
    uint64_t end = items.first + boundary(items.size(), index + 1, threads.size());
    runs_[threads.first + index].bounds.store(first | end << 32, std::memory_order_release);
  }
}

void Pool::run(int items, std::span<const int> node_ends) {
  unfinished_.store(items, std::memory_order_relaxed);
  if (node_ends.empty()) deal({0, items}, {0, threads()});
  for (size_t node = 0; node < node_ends.size(); node++)
    deal({node ? node_ends[node - 1] : 0, node_ends[node]}, node_threads_[node]);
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
    auto& run = runs_[victim(thread, offset)].bounds;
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
