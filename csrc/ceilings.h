// What this machine can do at best, measured through the same vector layer as the kernels.
#pragma once
#include <cstddef>

#include "pool.h"

namespace TOKENMILL {

// Bytes or multiply-adds a second, on all threads. The arithmetic runs in registers, with no scaling.
struct Ceilings {
  double memory, float32, int8, int4;
  double int16;  // 0 in a build that has no use for it.
};

// `bytes` of memory are taken for the test, and should be far more than the caches hold.
Ceilings measure_ceilings(Pool& pool, size_t bytes, bool sustained);

}  // namespace TOKENMILL
