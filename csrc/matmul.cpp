// Divides products into items for the threads, and items into tiles.
#include <type_traits>

#include "extension.h"
#include "held.h"

namespace TOKENMILL {
namespace {

// Tokens that pass over a panel while it is hot. Their activations stay in the second-level cache, or for the widest
// rows, stream from the third.
constexpr int kBlockTokens = 96;
// Weights that are unpacked take more tokens at a time, to share that work.
constexpr int kUnpackedBlockTokens = 192;
static_assert(kUnpackedBlockTokens % kExtensionTokens == 0);
// Groups that are unpacked at a time. Many tokens want long runs of their activations, for the prefetcher. Few want
// the unpacked weights in the first-level cache.
constexpr int kLongSpanGroups = 64, kShortSpanGroups = 16;
constexpr int kLongSpanTokens = 8 * kTileTokens;
// For `Reading::streams`.
constexpr int kStreams = 4;

// A gated band is one group of outputs, so that the thread which computed it can also quantize it.
using GateAndUp = float[2 * kGroup];
constexpr int kGatedPanels = 2 * kGroup / kPanelRows;

void activate(const GateAndUp* both, const Matrix& weights, int first, int tokens, int band, Buffer& out) {
  const Activation& a = weights.activation;
  // Shared panels give a vector of each in turn. Separate matrices give the whole gate first.
  int gate_step = weights.up ? 1 : 2, to_up = weights.up ? kGroup : kLanes;
  F32 limit = splat(a.limit), slope = splat(a.slope * -kLog2E), cubic = splat(a.cubic * -kLog2E);
  for (int t = 0; t < tokens; t++) {
    alignas(kCacheLine) float product[kGroup];
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      F32 gate = load(both[t] + gate_step * i), up = load(both[t] + gate_step * i + to_up);
      // Unlike min and max, these let a NaN through to where it is reported.
      gate = gate > limit ? limit : gate;
      up = up > limit ? limit : up < -limit ? -limit : up;
      F32 exponent = gate * fma(cubic * gate, gate, slope);
      store(product + i, gate / (1.f + exp2(min(exponent, splat(126.f)))) * (up + a.shift));
    }
    out.put(first + t, band, 1, product);
  }
}

void activate_ungated(GateAndUp* sums, UngatedActivation activation, int first, int tokens, int band, Buffer& out) {
  for (int t = 0; t < tokens; t++) {
    UNROLL for (int i = 0; i < kGroup; i += kLanes) store(sums[t] + i, activation(load(sums[t] + i)));
  }
  for (int t = 0; t < tokens; t++) out.put(first + t, band, 1, sums[t]);
}

template <class Block, class... Others>
constexpr bool kIsOneOf = (std::is_same_v<Block, Others> || ...);

template <class Block>
constexpr bool kNeedsNoUnpacking = !Quantized<Block> || kIsOneOf<Block, Int8Block>;

// Each tile takes time to compile. These formats are slow enough to decode that the way of reading them matters only
// for one or two tokens.
template <int T, class Block>
constexpr bool kHasAllReadings =
    T <= 2 || !kIsOneOf<Block, Nested2Block, Centred<3>, Iq4NlBlock, Iq4XsBlock, Nvfp4Block>;

template <int T>
using StreamTile = void (*)(const Matrix&, int, int, int, const Buffer&, int, F32 (*)[T][2]);

// Null if there is none. A codebook is always unpacked, since its lookups need the registers for themselves.
template <int T>
StreamTile<T> find_stream_tile(const Matrix& weights, Reading reading) {
  return with_block_type(weights.format, [&]<class Block>() -> StreamTile<T> {
    if (Quantized<Block> != bool(weights.basis)) return nullptr;
    if constexpr (!HasCodebook<Block>) {
      if (reading == Reading::near) return stream_tile<T, Block, Reading::near>;
      if constexpr (kHasAllReadings<T, Block>) {
        return reading == Reading::ahead ? stream_tile<T, Block, Reading::ahead>
                                         : stream_tile<T, Block, Reading::streams>;
      }
    }
    return nullptr;
  });
}

template <int T>
void multiply_streamed(const Matrix& weights, int panel, const Buffer& x, const Destination& out) {
  F32 sums[1][T][2];
  find_stream_tile<T>(weights, Reading::near)(weights, panel, 0, 1, x, out.first, sums);
  store_sums(sums[0], out.to, out.stride);
}

// The tiles share out the fetch of the `bytes` at `next`, so that memory is busy while they compute.
template <class Block>
[[gnu::noinline]] void multiply_span(const Span<Block>& span, const Buffer& x, const Destination& out, const char* next,
                                     int bytes) {
  int tiles = ceil_div(out.tokens, kTileTokens), lines = ceil_div(bytes, kCacheLine * tiles * span.groups);
  const char* end = next + bytes;
  for (int done = 0; done < out.tokens; tiles--, next += lines * span.groups * kCacheLine) {
    int count = ceil_div(out.tokens - done, tiles);
    with_constant<kTileTokens>(count, [&]<int T>() {
      tile<T>(span, x, out.first + done, next, next < end ? lines : 0, out.to + done * out.stride);
    });
    done += count;
  }
}

template <class Block>
void multiply_packed(const Matrix& weights, int panel, const Buffer& x, const Destination& out) {
  Span<Block> span{weights.panel<Block>(panel), 0, x.groups, bias_of(weights, panel), out.stride};
  span.row_scales = weights.row_scales<Block>(panel);
  auto* next = reinterpret_cast<const char*>(weights.panel<Block>(panel + 1));
  multiply_span(span, x, out, next, kGroupBytes<Block> * x.groups);
}

template <class Block, class Group>
void multiply_unpacked(const Matrix& weights, int panel, const Buffer& x, const Destination& out) {
  Group unpacked[kLongSpanGroups];
  int span_groups = out.tokens < kLongSpanTokens ? kShortSpanGroups : kLongSpanGroups;
  Span<Group> span{unpacked, 0, 0, bias_of(weights, panel), out.stride};
  const Block* packed = weights.panel<Block>(panel);
  const Floats* row_scales = weights.row_scales<Block>(panel);
  const Codebook* codebook = weights.codebook.get();
  // Whichever takes longer fetches the weights that come next: unpacking, or the tiles.
  bool is_one_tile = out.tokens <= kTileTokens;
  auto bytes_at = [&](unsigned group) { return reinterpret_cast<const char*>(packed) + group * kGroupBytes<Block>; };
  for (; span.first_group < x.groups; span.first_group += span_groups) {
    span.groups = std::min(span_groups, x.groups - span.first_group);
    for (unsigned index = 0, groups = span.groups, group = span.first_group; index < groups; index++, group++) {
      if (is_one_tile) fetch_group<Block>(bytes_at(group) + kBytesAhead);
      unpack(packed[group / Block::kGroups], group % Block::kGroups, row_scales, codebook, unpacked[index]);
      if constexpr (IsPaired<Group>) unpacked[index].pair();
    }
    int next_bytes = is_one_tile ? 0 : span_groups * kGroupBytes<Block>;
    multiply_span(span, x, out, bytes_at(span.first_group + span.groups), next_bytes);
  }
}

// Float weights, for an input that was quantized for the rest of their stack.
template <class Block>
void multiply_widened(const Matrix& weights, int panel, const Buffer& x, const Destination& out) {
  static thread_local std::optional<Buffer> floats;
  if (!floats || floats->groups < x.groups) floats.emplace(kTileTokens, x.width, false);
  Span<Block> span{weights.panel<Block>(panel), 0, x.groups, bias_of(weights, panel), out.stride};
  for (int done = 0; done < out.tokens; done += kTileTokens) {
    int count = std::min(kTileTokens, out.tokens - done);
    for (int t = 0; t < count; t++) {
      const QuantizedGroup* groups = x.row<QuantizedGroup>(out.first + done + t);
      for (int c = 0; c < x.groups * kGroup; c += kLanes)
        store(floats->row(t) + c, load_bytes(groups[c / kGroup].values + c % kGroup) * groups[c / kGroup].scale);
    }
    multiply_span(span, *floats, {0, count, out.to + done * out.stride, out.stride}, nullptr, 0);
  }
}

bool has_stream_tile(const Matrix& weights, int tokens, Reading reading) {
  bool found = false;
  with_constant<kTileTokens>(tokens, [&]<int T>() { found = find_stream_tile<T>(weights, reading); });
  return found;
}

// Floats that share a quantized input stay on the vector kernels.
bool uses_extension(const Matrix& weights, int tokens) {
  return weights.extension_min_tokens && tokens >= *weights.extension_min_tokens &&
         is_quantized(weights.format) == weights.quantized() && find_extension_kernel(weights.format);
}

// For more than one tile, or a codebook. Weights are decoded into a `Group`.
template <class Block, class Group>
PanelKernel find_decoding_kernel(int tokens) {
  if constexpr (kHoldsGroups) {
    if (tokens <= kMaxHeldTokens) return multiply_held<Block, Group>;
  } else if constexpr (Block::kBits == 4) {
    // Nibbles cost so little to decode that two or three tiles had better each do it.
    if (tokens <= 3 * kTileTokens) return multiply_packed<Block>;
  }
  return multiply_unpacked<Block, Group>;
}

PanelKernel find_panel_kernel(const Matrix& weights, int tokens) {
  if (uses_extension(weights, tokens)) return find_extension_kernel(weights.format);
  PanelKernel kernel = nullptr;
  if (has_stream_tile(weights, tokens, Reading::near)) {
    with_constant<kTileTokens>(tokens, [&]<int T>() { kernel = multiply_streamed<T>; });
    return kernel;
  }
  return with_block_type(weights.format, [&]<class Block>() -> PanelKernel {
    if constexpr (!Quantized<Block>) {
      return weights.basis ? multiply_widened<Block> : multiply_packed<Block>;
    } else if constexpr (kNeedsNoUnpacking<Block>) {
      return multiply_packed<Block>;
    } else {
      if constexpr (Pairable<Block>) {
        if (weights.basis->paired && pairing_pays())
          return find_decoding_kernel<Block, PairedGroup<Unpacked<Block>>>(tokens);
      }
      return find_decoding_kernel<Block, Unpacked<Block>>(tokens);
    }
  });
}

struct Task : Product {
  void (*run)(const Task&, int item, const Buffer& x, Buffer& out);
  int items, end;  // Its items end at `end` among those of the stage.
  int block_tokens;
  Reading reading;
  Share bands;  // Those that lie on its threads' NUMA node.

  int first_panel() const { return copy * weights->panels + bands.first * weights->band_panels(); }
  int units() const { return bands.size() * (weights->gated ? 1 : weights->band_panels()); }
};

template <int T>
void multiply_few(const Task& task, int item, const Buffer& x, Buffer& out) {
  const Matrix& weights = *task.weights;
  int items = task.items, streams = ceil_div(task.units() - item, items);
  Reading alone = task.reading == Reading::streams ? Reading::ahead : task.reading;
  StreamTile<T> tile = find_stream_tile<T>(weights, items != task.units() ? Reading::streams : alone);
  F32 sums[kStreams][T][2];
  if (!weights.gated) {
    tile(weights, task.first_panel() + item, items, streams, x, task.first, sums);
    float* to = out.row(task.first) + task.column + task.bands.first * kGroup;
    for (int s = 0; s < streams; s++) store_sums(sums[s], to + (item + s * items) * kPanelRows, out.groups * kGroup);
    return;
  }
  alignas(kCacheLine) GateAndUp both[kStreams][T];
  for (int p = 0; p < kGatedPanels; p++) {
    tile(weights, task.first_panel() + item * kGatedPanels + p, items * kGatedPanels, streams, x, task.first, sums);
    for (int s = 0; s < streams; s++) store_sums(sums[s], both[s][0] + p * kPanelRows, 2 * kGroup);
  }
  for (int s = 0; s < streams; s++) activate(both[s], weights, task.first, T, task.bands.first + item + s * items, out);
}

// An item is half a panel.
void multiply_halves(const Task& task, int item, const Buffer& x, Buffer& out) {
  const Matrix& weights = *task.weights;
  F32 sums = with_block_type(weights.format, [&]<class Block>() {
    if constexpr (HasCodebook<Block>) {
      return F32{};  // It has no stream tile, so it never comes here.
    } else {
      auto tile = item % 2 ? half_tile<1, Block> : half_tile<0, Block>;
      return tile(weights, task.first_panel() + item / 2, x, task.first);
    }
  });
  store(out.row(task.first) + task.column + task.bands.first * kGroup + item * kLanes, sums);
}

void multiply_band(const Matrix& weights, int copy, int band, const Buffer& x, Destination out) {
  PanelKernel kernel = find_panel_kernel(weights, out.tokens);
  for (int p = 0, panels = weights.band_panels(); p < panels; p++, out.to += kPanelRows)
    kernel(weights, copy * weights.panels + band * panels + p, x, out);
}

void multiply_many(const Task& task, int item, const Buffer& x, Buffer& out) {
  const Matrix& weights = *task.weights;
  int band = task.bands.first + item % task.bands.size(), skipped = item / task.bands.size() * task.block_tokens;
  int first = task.first + skipped, tokens = std::min(task.block_tokens, task.tokens - skipped);
  alignas(kCacheLine) GateAndUp both[round_up(kUnpackedBlockTokens, kTileTokens)];
  float* to = weights.activated() ? both[0] : out.row(first) + task.column + band * kGroup;
  size_t stride = (weights.activated() ? 2 : out.groups) * kGroup;
  multiply_band(weights, task.copy, band, x, {first, tokens, to, stride});
  if (weights.up) multiply_band(*weights.up, task.copy, band, x, {first, tokens, to + kGroup, stride});
  if (weights.gated || weights.up) {
    activate(both, weights, first, tokens, band, out);
  } else if (weights.ungated_activation) {
    activate_ungated(both, *weights.ungated_activation, first, tokens, band, out);
  }
}

// `least` items keep the threads busy. If `is_crowded`, the stage has more threads than panels.
Task divide(const Product& product, Share own_bands, int least, bool is_crowded, Reading reading) {
  const Matrix& weights = *product.weights;
  Task task{product, multiply_many, 0, 0, 0, reading, own_bands};
  bool is_extended = uses_extension(weights, product.tokens);
  // Only encoders have an ungated activation, and they never run one token at a time.
  bool few = !is_extended && has_stream_tile(weights, product.tokens, Reading::streams) && !weights.up &&
             !weights.ungated_activation;
  // Threads that share a panel share its cache lines, which may cost more than it gains. So only one way of reading
  // shares panels, and the timed trial decides.
  bool shares_panels = is_crowded && reading == Reading::near && !is_extended && product.tokens <= kTileTokens;
  if (shares_panels && product.tokens > 1) {
    task.block_tokens = ceil_div(product.tokens, ceil_div(least, own_bands.size()));
    task.items = own_bands.size() * ceil_div(product.tokens, task.block_tokens);
    return task;
  }
  if (shares_panels && few && !weights.gated) {
    task.run = multiply_halves;
    task.items = 2 * task.units();
    return task;
  }
  if (few) with_constant<kTileTokens>(product.tokens, [&]<int T>() { task.run = multiply_few<T>; });
  int units = task.units(), bands = own_bands.size();
  if (few) {
    // Many threads need many items more than they need streams.
    task.items = reading != Reading::streams ? units : ceil_div(units, std::clamp(units / least, 1, kStreams));
  } else {
    bool is_plain = with_block_type(weights.format, []<class Block>() { return kNeedsNoUnpacking<Block>; });
    int most_tokens = is_plain && !is_extended ? kBlockTokens : kUnpackedBlockTokens;
    int blocks = std::max(ceil_div(product.tokens, most_tokens), ceil_div(least, bands));
    task.block_tokens = round_up(ceil_div(product.tokens, blocks), is_extended ? kExtensionTokens : kTileTokens);
    task.items = bands * ceil_div(product.tokens, task.block_tokens);
  }
  return task;
}

}  // namespace

void matmul(Pool& pool, const Buffer& x, std::span<const Product> products, Buffer& out, Reading reading) {
  out.rows = x.rows;
  if (!x.rows) return;
  static thread_local std::vector<Task> scratch;
  std::vector<Task>& tasks = scratch;
  tasks.clear();
  int items = 0;
  static thread_local std::vector<int> node_ends;
  node_ends.clear();
  int panels = 0;
  for (const Product& product : products) panels += product.weights->panels;
  bool is_crowded = panels < pool.threads();
  // Every node takes part in every product, so that the choice of experts cannot leave a node's memory idle.
  for (int node = 0; node < pool.nodes(); node++) {
    int least = ceil_div(2 * pool.threads_of(node), int(products.size()));
    for (const Product& product : products) {
      Share bands = pool.share(node, product.weights->bands);
      if (!bands.size()) continue;
      tasks.push_back(divide(product, bands, least, is_crowded, reading));
      tasks.back().end = items += tasks.back().items;
    }
    node_ends.push_back(items);
  }
  auto run_item = [&](int item, int) {
    const Task& task = *std::ranges::upper_bound(tasks, item, {}, &Task::end);
    task.run(task, item - task.end + task.items, x, out);
  };
  pool.for_each(items, run_item, node_ends);
}

}  // namespace TOKENMILL
