#include "ceilings.h"

#include "memory.h"
#include "simd/int16.h"

namespace TOKENMILL {
namespace {

// Enough independent sums to hide the latency of any multiplier.
constexpr int kSums = 12;

// The best of several tries, since noise only ever slows one down. Or else their mean, which is all that work
// lasting as long can hope for.
template <class Body>
double rate(Pool& pool, bool sustained, int items, double work_an_item, const Body& body) {
  constexpr int kTries = 7;
  double least = kInfinity, total = 0;
  for (int attempt = 0; attempt < kTries; attempt++) {
    double start = now();
    pool.for_each(items, body);
    double seconds = now() - start;
    least = std::min(least, seconds), total += seconds;
  }
  return items * work_an_item / (sustained ? total / kTries : least);
}

template <class Vector>
void keep(const Vector& v) {
  asm volatile("" : : "m"(v));
}

template <size_t kStreams, int kBytesAhead = 0>
double memory_rate(Pool& pool, bool sustained, const std::byte* memory, size_t share) {
  // Streams that lie a power of two apart would fight over the same cache sets.
  size_t length = share / kStreams / kCacheLine * kCacheLine - 33 * kCacheLine;
  return rate(pool, sustained, pool.threads(), double(length * kStreams), [&](int item, int) {
    I32 seen{};
    for (const std::byte *at = memory + item * share, *end = at + length; at < end; at += kCacheLine) {
      if (kBytesAhead) __builtin_prefetch(at + kBytesAhead);
      UNROLL for (size_t stream = 0; stream < kStreams; stream++) seen |= load<I32>(at + stream * length);
    }
    keep(seen);
  });
}

// Processors differ in how many streams at once they read fastest.
double memory_rate(Pool& pool, bool sustained, size_t bytes) {
  size_t share = std::max<size_t>(bytes / pool.threads() / kCacheLine * kCacheLine, 1 << 20);
  Memory memory = allocate(share * pool.threads());
  pool.for_each(pool.threads(), [&](int item, int) { std::memset(memory.get() + item * share, 1, share); });
  return std::max(
      {memory_rate<1>(pool, sustained, memory.get(), share), memory_rate<1, 4096>(pool, sustained, memory.get(), share),
       memory_rate<4>(pool, sustained, memory.get(), share), memory_rate<8>(pool, sustained, memory.get(), share)});
}

// Each sum is also its own operand, so that the compiler can hoist no product. All stay zero.
template <class Vector, class Step>
double arithmetic_rate(Pool& pool, int products_a_lane, Step step) {
  constexpr int kRounds = 200'000;
  return rate(pool, false, 16 * pool.threads(), double(kRounds) * kSums * kLanes * products_a_lane, [&](int, int) {
    alignas(kCacheLine) int8_t zeros[kSums][kCacheLine] = {};
    asm volatile("" : "+m"(zeros));
    Vector sums[kSums];
    UNROLL for (int i = 0; i < kSums; i++) sums[i] = load<Vector>(zeros[i]);
    for (int round = 0; round < kRounds; round++) {
      UNROLL for (Vector& sum : sums) sum = step(sum, zeros[0]);
    }
    Vector total{};
    UNROLL for (Vector sum : sums) total += sum;
    keep(total);
  });
}

}  // namespace

Ceilings measure_ceilings(Pool& pool, size_t bytes, bool sustained) {
  return {
      memory_rate(pool, sustained, bytes),
      arithmetic_rate<F32>(pool, 1, [](F32 sum, const int8_t* x) { return fma(sum, load(x), sum); }),
      arithmetic_rate<I32>(pool, 4, [](I32 sum, const int8_t* x) { return dot_int8(sum, sum, load_quad(x, 0)); }),
      arithmetic_rate<I32>(pool, 4, [](I32 sum, const int8_t* x) { return dot_int4(sum, sum, load_quad(x, 0)); }),
      kFastInt16
          ? arithmetic_rate<I32>(pool, 2, [](I32 sum, const int8_t* x) { return dot_int16(sum, sum, load<I32>(x)); })
          : 0,
  };
}

}  // namespace TOKENMILL
