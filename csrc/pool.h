// A thread pool for stages that last microseconds.
#pragma once
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

namespace TOKENMILL {

// Seconds, on the clock of Python's time.monotonic.
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// From `first` to before `end`.
struct Share {
  int first, end;

  int size() const { return end - first; }
};

// Each thread starts on its own run of items, which keeps its reads sequential, then takes from the far
// end of the others', on its own NUMA node first. The caller waits for items, not for threads: one that is asleep or
// descheduled between items delays nobody.
class Pool {
 public:
  explicit Pool(int threads) : Pool(std::vector{threads}) {}
  // How many threads each node has. They are numbered node by node, and the caller is thread 0.
  explicit Pool(const std::vector<int>& node_threads);
  ~Pool();

  int threads() const { return int(runs_.size()); }
  int nodes() const { return int(node_threads_.size()); }
  int threads_of(int node) const { return node_threads_[node].size(); }

  // A node's part of `count` things, in proportion to its threads. Both products and the placement of their weights
  // divide a matrix's bands by this.
  Share share(int node, int count) const;

  // The thread whose run `thread` takes from in each turn, starting with its own.
  int victim(int thread, int turn) const;

  // The system's handle for any thread but the caller.
  std::thread::native_handle_type handle(int thread) { return workers_[thread - 1].native_handle(); }

  // From here on, help() grows by the time that the other threads work, less the time that the caller waits.
  void start_timing() { timed_ = true; }
  double help() const;

  int first_items = 0;  // In the first stage since the caller last cleared this.

  // Calls body(item, thread) for every item, and returns when all are done. The body must not throw.
  // With `node_ends`, each node's threads start on the items from the end of the node before to its own.
  template <class Body>
  void for_each(int items, const Body& body, std::span<const int> node_ends = {}) {
    if (!first_items) first_items = items;
    if (items <= 1 || threads() == 1) {
      for (int item = 0; item < items; item++) body(item, 0);
      return;
    }
    body_ = &body;
    call_ = [](const void* erased, int item, int thread) { (*static_cast<const Body*>(erased))(item, thread); };
    run(items, node_ends);
  }

 private:
  // The unclaimed items, as first | end << 32. Two cache lines apart, since lines are fetched in pairs.
  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};
    double help = 0;
  };

  void deal(Share items, Share threads);
  void run(int items, std::span<const int> node_ends);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Run> runs_;
  std::vector<Share> node_threads_;
  std::vector<int> node_of_;  // For each thread.
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint32_t> stage_{0};
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false}, timed_{false};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace TOKENMILL
