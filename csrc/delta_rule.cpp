#include "delta_rule.h"

#include <array>
#include <cmath>
#include <numeric>
#include <utility>

namespace TOKENMILL {
namespace {

constexpr int kLineFloats = kCacheLine / sizeof(float);
// Tokens that pass over a strip while it is in the first-level cache.
constexpr int kPassTokens = 32;
// A strip this wide loads a row's three scalars once for at least two vectors.
constexpr int kStripLines = ceil_div(2 * kLanes, kLineFloats);
// Inside the root, when queries and keys are scaled to unit length.
constexpr float kUnitEpsilon = 1e-6f;

// A state that no key renews decays through the subnormal floats, which some processors compute 100 times slower.
// While this lives, they are zeros.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(get()) { set(saved_ | kFlush); }
  ~FlushSubnormals() { set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // FTZ and DAZ.
  static uint64_t get() { return __builtin_ia32_stmxcsr(); }
  static void set(uint64_t mode) { __builtin_ia32_ldmxcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FZ.
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
#endif

  uint64_t saved_;
};

// A matrix's columns are independent, so it is kept as strips of them: [strip][key][column]. Blocks may end at any
// cache line, so a strip is worked on where it lies, through a pointer to each line.
using Strip = std::array<float*, kMaxDeltaHeadSize * kStripLines>;

// Where matrices lie: in a state's blocks from `offset` on, or else in scratch memory.
struct Home {
  std::span<const int> blocks;
  size_t offset = 0;
  float* scratch = nullptr;

  void find(const KvCache& cache, size_t first_line, int lines, Strip& strip) const {
    auto add = [&](std::byte* piece, size_t done, size_t bytes) {
      float** to = &strip[done / kCacheLine];
      for (size_t line = 0; line < bytes / kCacheLine; line++)
        to[line] = reinterpret_cast<float*>(piece + line * kCacheLine);
    };
    if (scratch) return add(reinterpret_cast<std::byte*>(scratch + first_line * kLineFloats), 0, lines * kCacheLine);
    cache.for_each_piece(blocks, offset + first_line * kCacheLine, lines * kCacheLine, add);
  }
};

// Sums over a strip's rows. Even and odd rows have their own, so that no add waits for the one before.
template <int L>
struct Sums {
  static constexpr int kVectors = L * kLineFloats / kLanes;
  F32 parts[2][kVectors] = {};

  F32 total(int v) const { return parts[0][v] + parts[1][v]; }
};

template <int L>
float* vector_at(const Strip& strip, int row, int v) {
  return strip[row * L + v * kLanes / kLineFloats] + v * kLanes % kLineFloats;
}

// What a strip holds for `key`. Also fetches half of the strip whose lines start at `ahead`.
template <int L>
[[gnu::always_inline]] inline Sums<L> recall(const Strip& strip, int rows, const float* key, float* const* ahead) {
  Sums<L> sums;
  for (int pair = 0; pair < rows; pair += 2) {
    UNROLL for (int line = 0; line < L; line++) __builtin_prefetch(*ahead++, 1);
    UNROLL for (int odd = 0; odd < 2; odd++) {
      F32 k = splat(key[pair + odd]);
      UNROLL for (int v = 0; v < sums.kVectors; v++) sums.parts[odd][v] =
          fma(load(vector_at<L>(strip, pair + odd, v)), k, sums.parts[odd][v]);
    }
  }
  return sums;
}

// One token's part in one strip. `values` are its columns of v, and are replaced by the output.
struct Token {
  const float *query, *key, *next_key;
  float* values;
  float decay, beta;
};

// S = decay S + k u', with u = beta (v - decay S'k), and the output is S'q. The same pass recalls the next token's
// key, in the order that `recall` would, so a strip is loaded and stored once a token.
template <int L, bool kHasNext, bool kFetch>
[[gnu::always_inline]] inline Sums<L> advance(const Strip& strip, int rows, Token token, const Sums<L>& recalled,
                                              float* const* ahead) {
  constexpr int kVectors = Sums<L>::kVectors;
  F32 decay = splat(token.decay), update[kVectors];
  UNROLL for (int v = 0; v < kVectors; v++) update[v] =
      (load(token.values + v * kLanes) - decay * recalled.total(v)) * token.beta;
  Sums<L> output, next;
  for (int pair = 0; pair < rows; pair += 2) {
    UNROLL for (int line = 0; kFetch && line < L; line++) __builtin_prefetch(*ahead++, 1);
    UNROLL for (int odd = 0; odd < 2; odd++) {
      int row = pair + odd;
      F32 k = splat(token.key[row]), q = splat(token.query[row]);
      F32 next_k = kHasNext ? splat(token.next_key[row]) : F32{};
      UNROLL for (int v = 0; v < kVectors; v++) {
        float* at = vector_at<L>(strip, row, v);
        F32 state = fma(k, update[v], load(at) * decay);
        store(at, state);
        output.parts[odd][v] = fma(state, q, output.parts[odd][v]);
        if (kHasNext) next.parts[odd][v] = fma(state, next_k, next.parts[odd][v]);
      }
    }
  }
  UNROLL for (int v = 0; v < kVectors; v++) store(token.values + v * kLanes, output.total(v));
  return next;
}

void fetch(const void* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
  // GCC drops the calls of a function that only prefetches.
  asm volatile("");
}

F32 silu(F32 x) { return x * sigmoid(x); }

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

void scale_to_length(float* head, int size, float length) {
  F32 squares{};
  for (int i = 0; i < size; i += kLanes) squares = fma(load(head + i), load(head + i), squares);
  float scale = length / std::sqrt(reduce_sum(squares) + kUnitEpsilon);
  for (int i = 0; i < size; i += kLanes) store(head + i, load(head + i) * scale);
}

// A thread's own, aligned and grown on demand.
float* scratch_floats(size_t count) {
  static thread_local std::vector<float> floats;
  floats.resize(std::max(floats.size(), count + kLineFloats));
  return floats.data() + -reinterpret_cast<uintptr_t>(floats.data()) % kCacheLine / sizeof(float);
}

int strip_width_of(const DeltaRuleLayer& layer) {
  return layer.value_size % (kStripLines * kLineFloats) ? kLineFloats : kStripLines * kLineFloats;
}

const float* gate_of(const DeltaRuleLayer& layer, const Buffer& qkvz, int row, int head) {
  return qkvz.row(row) + layer.conv_width() + head * layer.value_size;
}

void apply_gate(const float* gate, int size, float* values) {
  for (int i = 0; i < size; i += kLanes) store(values + i, load(values + i) * silu(load(gate + i)));
}

void write_head(const float* values, int size, int row, int head, Buffer& out) {
  if (out.quantized) return out.put(row, head * size / kGroup, size / kGroup, values);
  std::copy_n(values, size, out.row(row) + head * size);
}

// Not inlined, so that no arithmetic moves out from under `FlushSubnormals`.
[[gnu::noinline]] void finish_row(const DeltaRuleLayer& layer, const Buffer& qkvz, int row, float* values,
                                  Buffer& out) {
  for (int head = 0, size = layer.value_size; head < layer.value_heads(); head++, values += size) {
    layer.norm.apply(values, values);
    apply_gate(gate_of(layer, qkvz, row, head), size, values);
    write_head(values, size, row, head, out);
  }
}

}  // namespace

// Computes one item.
class DeltaRule::Worker {
 public:
  Worker(const DeltaRule& rule, Item item, const Step& step, const KvCache& cache, const Buffer& qkvz, const Buffer& ba,
         Buffer& out, float* unnormed)
      : rule_(rule),
        layer_(rule.layer),
        item_(item),
        chunk_(step.chunks[item.chunk]),
        cache_(cache),
        qkvz_(qkvz),
        ba_(ba),
        out_(out),
        unnormed_(unnormed),
        ring_(chunk_.state.continues() ? layer_.conv.own : layer_.conv.snapshot),
        stored_(chunk_.start - chunk_.replayed),
        settled_(chunk_.end() - chunk_.drafted),
        key_column_(layer_.key_head_of[rule.order_[item.first]] * layer_.key_size),
        strip_width_(strip_width_of(layer_)),
        strip_lines_(layer_.key_size * strip_width_ / kLineFloats),
        head_strips_(layer_.value_size / strip_width_),
        strips_(head_strips_ * (item.end - item.first) / item.parts),
        width_(layer_.value_size / item.parts),
        first_column_(item.part * width_) {
    size_t keys = kPassTokens * layer_.key_size, values = kPassTokens * layer_.value_size;
    size_t earlier = (layer_.history() + chunk_.replayed) * std::max(layer_.key_size, layer_.value_size);
    queries_ = scratch_floats(2 * keys + values + earlier + size_t(strips_) * strip_lines_ * kLineFloats);
    keys_ = queries_ + keys;
    values_ = keys_ + keys;
    earlier_ = values_ + values;
    spare_.scratch = earlier_ + earlier;
  }

  // Not inlined, so that no arithmetic moves out from under `FlushSubnormals`.
  [[gnu::noinline]] void run() {
    const StateBlocks& state = chunk_.state;
    Home home = state.write.empty() ? spare_ : home_in(state.write, layer_.own_offset);
    if (state.read.empty()) {
      clear(home);
    } else {
      fetch_convolutions();
      if (!state.continues()) copy(home_in(state.read, layer_.snapshot_offset), home);
    }
    for (int first = stored_, end; first < chunk_.end(); first = end) {
      // Drafts run on a copy.
      if (first == settled_ && !home.scratch) copy(std::exchange(home, spare_), spare_);
      end = std::min(first + kPassTokens, first < settled_ ? settled_ : chunk_.end());
      for (auto& [position, blocks] : state.snapshots)
        if (position > first) end = std::min(end, position);
      pass(home, first, end - first);
      for (auto& [position, blocks] : state.snapshots)
        if (position == end) copy(home, home_in(blocks, layer_.snapshot_offset));
    }
  }

 private:
  // One head's, among the convolution's.
  struct Channels {
    int first, count;
  };

  Channels query_channels() const { return {key_column_, layer_.key_size}; }
  Channels key_channels() const { return {layer_.key_width() + key_column_, layer_.key_size}; }
  Channels value_channels(int head) const {
    return {2 * layer_.key_width() + head * layer_.value_size + first_column_, width_};
  }

  Home home_in(std::span<const int> blocks, size_t offset) const {
    size_t first_strip = item_.first * head_strips_ + item_.part * strips_;
    return {blocks, offset + first_strip * strip_lines_ * kCacheLine};
  }

  void find(const Home& home, int index, Strip& strip) const {
    home.find(cache_, size_t(index) * strip_lines_, strip_lines_, strip);
  }

  void clear(const Home& home) const {
    Strip strip;
    for (int index = 0; index < strips_; index++) {
      find(home, index, strip);
      for (int line = 0; line < strip_lines_; line++) std::memset(strip[line], 0, kCacheLine);
    }
  }

  void copy(const Home& from, const Home& to) const {
    Strip source, target;
    for (int index = 0; index < strips_; index++) {
      find(from, index, source);
      find(to, index, target);
      for (int line = 0; line < strip_lines_; line++) std::memmove(target[line], source[line], kCacheLine);
    }
  }

  size_t ring_offset(int position, const Channels& channels) const {
    return ring_.row_offset(position, layer_.conv_width()) + channels.first * sizeof(float);
  }

  // These pieces are short and far apart, so their misses overlap only if they are all asked for at once.
  void fetch_convolutions() const {
    auto fetch_head = [&](const Channels& channels) {
      size_t bytes = channels.count * sizeof(float);
      fetch(&layer_.conv.bias[channels.first], bytes);
      for (auto& tap : layer_.conv.taps) fetch(&tap[channels.first], bytes);
      for (int position = std::max(0, stored_ - layer_.history()); position < chunk_.start; position++)
        cache_.for_each_piece(chunk_.state.read, ring_offset(position, channels), bytes,
                              [](std::byte* piece, size_t, size_t count) { fetch(piece, count); });
    };
    fetch_head(query_channels());
    fetch_head(key_channels());
    for (int slot = item_.first; slot < item_.end; slot++) fetch_head(value_channels(rule_.order_[slot]));
  }

  // The convolution and SiLU, for `count` tokens from position `first` on.
  void convolve(const Channels& channels, int first, int count, float* to) {
    int oldest = first - layer_.history(), size = channels.count, taps = layer_.history() + 1;
    const float* rows[kPassTokens + kMaxDeltaTaps];
    for (int position = oldest; position < first + count; position++) {
      if (position >= chunk_.start) {
        rows[position - oldest] = qkvz_.row(chunk_.row_of(position)) + channels.first;
        continue;
      }
      float* row = earlier_ + (position - oldest) * size;
      rows[position - oldest] = row;
      if (position < 0 || chunk_.state.read.empty()) {
        std::fill_n(row, size, 0.f);
      } else {
        cache_.read_state(chunk_.state.read, ring_offset(position, channels), size * sizeof(float), row);
      }
    }
    const float *weights[kMaxDeltaTaps], *bias = &layer_.conv.bias[channels.first];
    for (int tap = 0; tap < taps; tap++) weights[tap] = &layer_.conv.taps[tap][channels.first];
    auto with_taps = [&](auto taps) {
      for (int t = 0; t < count; t++)
        for (int i = 0; i < size; i += kLanes) {
          F32 sum = load(bias + i);
          for (int tap = 0; tap < taps; tap++) sum = fma(load(rows[t + tap] + i), load(weights[tap] + i), sum);
          store(to + t * size + i, silu(sum));
        }
    };
    // Every released model has four.
    if (taps == 4) return with_taps(std::integral_constant<int, 4>{});
    with_taps(taps);
  }

  void compute_gates(int head, int first, int count) {
    for (int t = 0, position = first; t < count; t++, position++) {
      float b, a;
      if (position >= chunk_.start) {
        b = ba_.row(chunk_.row_of(position))[head];
        a = ba_.row(chunk_.row_of(position))[layer_.value_heads() + head];
      } else {
        size_t offset = layer_.gates.row_offset(position, layer_.gate_row_floats) + head * sizeof(float);
        cache_.read_state(chunk_.state.read, offset, sizeof b, &b);
        cache_.read_state(chunk_.state.read, offset + layer_.value_heads() * sizeof(float), sizeof a, &a);
      }
      betas_[t] = 1 / (1 + std::exp(-b));
      decays_[t] = std::exp(layer_.decay_rates[head] * softplus(a + layer_.decay_biases[head]));
    }
  }

  // A long chunk's rows have left the caches, and lie too far apart for the processor to fetch ahead by itself.
  void fetch_inputs(int slot, int column, int position) const {
    if (position < chunk_.start) return;
    size_t bytes = strip_width_ * sizeof(float);
    int row = chunk_.row_of(position), head = rule_.order_[slot];
    fetch(gate_of(layer_, qkvz_, row, head) + first_column_ + column, bytes);
    if (position + kPassTokens >= chunk_.end()) return;
    const float* later = qkvz_.row(row + kPassTokens) + column;
    fetch(later + value_channels(head).first, bytes);
    if (slot > item_.first || column >= layer_.key_size) return;
    fetch(later + query_channels().first, bytes);
    fetch(later + key_channels().first, bytes);
  }

  template <int L>
  [[gnu::noinline]] void run_strip(const Strip& strip, const Strip& ahead, int slot, int column, int first, int count) {
    int rows = layer_.key_size;
    auto token = [&](int t) {
      const float* key = keys_ + t * rows;
      return Token{queries_ + t * rows, key, key + rows, values_ + t * width_ + column, decays_[t], betas_[t]};
    };
    Sums<L> recalled = recall<L>(strip, rows, keys_, ahead.data());
    for (int t = 0; t < count - 1; t++) {
      fetch_inputs(slot, column, first + t);
      recalled = advance<L, true, false>(strip, rows, token(t), recalled, nullptr);
    }
    fetch_inputs(slot, column, first + count - 1);
    advance<L, false, true>(strip, rows, token(count - 1), recalled, ahead.data() + rows * L / 2);
  }

  // The outputs of a pass, but for those of replayed drafts.
  void write_outputs(int head, int first, int count) const {
    int first_new = std::max(0, chunk_.start - first);
    auto values = [&](int t) { return values_ + t * width_; };
    auto row = [&](int t) { return chunk_.row_of(first + t); };
    if (item_.parts > 1) {
      float* own = unnormed_ + head * layer_.value_size + first_column_;
      for (int t = first_new; t < count; t++)
        std::copy_n(values(t), width_, own + size_t(row(t)) * layer_.value_width());
      return;
    }
    // Each of these is one long chain for a token, so short loops let the processor overlap several tokens.
    for (int t = first_new; t < count; t++) layer_.norm.apply(values(t), values(t));
    for (int t = first_new; t < count; t++) apply_gate(gate_of(layer_, qkvz_, row(t), head), width_, values(t));
    for (int t = first_new; t < count; t++) write_head(values(t), width_, row(t), head, out_);
  }

  // Takes every head of the item through `count` tokens from position `first` on.
  void pass(const Home& home, int first, int count) {
    int key_size = layer_.key_size;
    convolve(query_channels(), first, count, queries_);
    convolve(key_channels(), first, count, keys_);
    for (int t = 0; t < count; t++) {
      scale_to_length(queries_ + t * key_size, key_size, 1 / std::sqrt(float(key_size)));
      scale_to_length(keys_ + t * key_size, key_size, 1);
    }
    // After its last pass, a thread most likely goes on to the matrices that follow.
    bool goes_on = !home.scratch && first + count >= settled_ && item_.end < layer_.value_heads() && item_.parts == 1;
    Strip strips[2];
    find(home, 0, strips[0]);
    for (int slot = item_.first, index = 0; slot < item_.end; slot++) {
      int head = rule_.order_[slot];
      convolve(value_channels(head), first, count, values_);
      compute_gates(head, first, count);
      for (int column = 0; column < width_; column += strip_width_, index++) {
        Strip &strip = strips[index % 2], &ahead = strips[1 - index % 2];
        find(home, goes_on ? index + 1 : (index + 1) % strips_, ahead);
        if (strip_width_ == kLineFloats) {
          run_strip<1>(strip, ahead, slot, column, first, count);
        } else {
          run_strip<kStripLines>(strip, ahead, slot, column, first, count);
        }
      }
      write_outputs(head, first, count);
    }
  }

  const DeltaRule& rule_;
  const DeltaRuleLayer& layer_;
  const Item item_;
  const Chunk& chunk_;
  const KvCache& cache_;
  const Buffer &qkvz_, &ba_;
  Buffer& out_;
  float* const unnormed_;       // [row][head][column], for heads that are computed in parts.
  const Ring ring_;             // The convolution's, in the state that the chunk reads.
  const int stored_, settled_;  // Where the request's own matrices stand, before the step and after it.
  const int key_column_, strip_width_, strip_lines_, head_strips_, strips_;
  const int width_, first_column_;  // Of the item's columns in each of its heads.

  // For the tokens of one pass.
  float *queries_, *keys_, *values_;
  float decays_[kPassTokens], betas_[kPassTokens];
  float* earlier_;  // One head's inputs from before the chunk.
  Home spare_;
};

DeltaRule::DeltaRule(DeltaRuleLayer given) : layer(std::move(given)), order_(layer.value_heads()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](int head) { return layer.key_head_of[head]; });
}

// Each part repeats the convolution of the query and the key, so a head stays whole until it is work for two threads.
int DeltaRule::parts_of_head(const Step& step, const Chunk& chunk, int threads) const {
  double threads_a_head = double(threads) * chunk.count / step.rows.size() / layer.value_heads();
  if (threads_a_head < 2) return 1;
  int strips = layer.value_size / strip_width_of(layer);
  int parts = std::min(strips, int(std::ceil(threads_a_head)));
  while (strips % parts) parts++;
  return parts;
}

void DeltaRule::plan(const Step& step, int threads) {
  constexpr int64_t kItemsAThread = 4;
  auto key_head = [&](int slot) { return layer.key_head_of[order_[slot]]; };
  items_.clear();
  parted_rows_.clear();
  for (int index = 0; index < int(step.chunks.size()); index++) {
    const Chunk& chunk = step.chunks[index];
    int parts = parts_of_head(step, chunk, threads);
    if (parts > 1) {
      for (int slot = 0; slot < layer.value_heads(); slot++)
        for (int part = 0; part < parts; part++) items_.push_back({index, slot, slot + 1, part, parts});
      for (int t = 0; t < chunk.count; t++) parted_rows_.push_back(chunk.first_row + t);
      continue;
    }
    // Heads share their key head's convolution, unless such items would be too large to even out the load.
    int64_t total = int64_t(step.rows.size()) * layer.key_heads;
    bool shares = threads == 1 || kItemsAThread * threads * chunk.count <= total;
    for (int slot = 0; slot < layer.value_heads(); slot++) {
      if (shares && slot > 0 && key_head(slot) == key_head(slot - 1)) {
        items_.back().end++;
      } else {
        items_.push_back({index, slot, slot + 1});
      }
    }
  }
}

void DeltaRule::run(Pool& pool, const Step& step, const KvCache& cache, const Buffer& qkvz, const Buffer& ba,
                    Buffer& out) {
  out.rows = int(step.rows.size());
  plan(step, pool.threads());
  // The calling thread's, so that all layers share it.
  static thread_local std::optional<Buffer> scratch;
  size_t row_floats = layer.value_width();
  if (!parted_rows_.empty() && (!scratch || scratch->capacity < out.capacity || scratch->width < out.width))
    scratch.emplace(out.capacity, out.width, false);
  float* unnormed = scratch ? scratch->row(0) : nullptr;
  pool.for_each(int(items_.size()), [&](int item, int) {
    FlushSubnormals flush;
    Worker(*this, items_[item], step, cache, qkvz, ba, out, unnormed).run();
  });
  for_each_row(pool, int(parted_rows_.size()), [&](int index, int) {
    FlushSubnormals flush;
    int row = parted_rows_[index];
    finish_row(layer, qkvz, row, unnormed + row * row_floats, out);
  });
  // Only now may the rings be overwritten, since several items may read a key head's channels.
  pool.for_each(int(step.chunks.size()), [&](int index, int) {
    const Chunk& chunk = step.chunks[index];
    if (chunk.state.write.empty()) return;
    save_conv_inputs(cache, layer.conv, chunk, qkvz, chunk.drafted);
    for (int position = chunk.end() - chunk.drafted; position < chunk.end(); position++)
      cache.write_state(chunk.state.write, layer.gates.row_offset(position, layer.gate_row_floats),
                        ba.width * sizeof(float), ba.row(chunk.row_of(position)));
  });
}

}  // namespace TOKENMILL
