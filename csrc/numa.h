// What a large machine needs from the system: threads that stay on their cores, and to know where pages lie.
#pragma once
#include <cerrno>
#include <tuple>
#include <vector>

#ifdef __linux__
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "matrix.h"

namespace TOKENMILL {

// Returns 0, or the number of the error.
inline int pin([[maybe_unused]] Pool& pool, int thread, const std::vector<int>& cpus) {
  require(thread > 0 && thread < pool.threads() && !cpus.empty() && std::ranges::min(cpus) >= 0,
          "pin: there is no such thread or CPU");
#ifdef __linux__
  // One set holds only 1,024 CPUs.
  std::vector<cpu_set_t> sets(std::ranges::max(cpus) / CPU_SETSIZE + 1);
  size_t bytes = sets.size() * sizeof(cpu_set_t);
  for (int cpu : cpus) CPU_SET_S(cpu, bytes, sets.data());
  return pthread_setaffinity_np(pool.handle(thread), bytes, sets.data());
#else
  return ENOSYS;
#endif
}

// The node of the page at each address, or else the number of an error, negated. Nothing is moved.
inline std::vector<int> nodes_of_pages(const std::vector<uintptr_t>& addresses) {
  std::vector<int> nodes(addresses.size(), -ENOSYS);
#ifdef __linux__
  if (syscall(SYS_move_pages, 0, addresses.size(), addresses.data(), nullptr, nodes.data(), 0) < 0)
    std::ranges::fill(nodes, -errno);
#endif
  return nodes;
}

// Which of the pool's nodes reads each part of a matrix's memory, as the node, the first byte and the end. Row scales
// are too few to matter, and are left out.
inline std::vector<std::tuple<int, size_t, size_t>> readers_of(const Matrix& matrix, const Pool& pool) {
  size_t band_bytes = with_block_type(matrix.format, [&]<class Block>() {
    return sizeof(Block) * (matrix.groups / Block::kGroups) * matrix.band_panels();
  });
  std::vector<std::tuple<int, size_t, size_t>> ranges;
  for (int copy = 0; copy < matrix.copies; copy++)
    for (int node = 0; node < pool.nodes(); node++) {
      Share own = pool.share(node, matrix.bands);
      size_t before = size_t(copy) * matrix.bands;
      if (own.size()) ranges.emplace_back(node, (before + own.first) * band_bytes, (before + own.end) * band_bytes);
    }
  return ranges;
}

}  // namespace TOKENMILL
