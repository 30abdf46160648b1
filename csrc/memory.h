// Zeroed memory that costs nothing until it is touched.
#pragma once
#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

namespace TOKENMILL {

using Memory = std::shared_ptr<std::byte>;

inline Memory allocate(size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  // The sanitizer guards only the heap's edges.
  constexpr std::align_val_t kPage{4096};
  return Memory(new (kPage) std::byte[bytes](), [=](std::byte* own) { operator delete[](own, kPage); });
#endif
  constexpr size_t kHugePage = 2 << 20;
  size_t mapped = bytes + kHugePage;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  auto* aligned = static_cast<std::byte*>(start) + -reinterpret_cast<uintptr_t>(start) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(aligned, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return Memory(aligned, [=](std::byte*) { munmap(start, mapped); });
}

}  // namespace TOKENMILL
