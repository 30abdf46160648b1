#include "program.h"

#include <ctime>
#include <utility>

namespace TOKENMILL {
namespace {

bool within(int index, int size) { return index >= 0 && index < size; }

bool is_writable(const Buffer& buffer) { return !buffer.quantized || buffer.basis; }

bool holds_floats(const Buffer& buffer, int rows, int width) {
  return !buffer.quantized && buffer.capacity >= rows && buffer.width == width;
}

bool can_hold(const Buffer& buffer, int rows, int width) {
  return is_writable(buffer) && buffer.capacity >= rows && buffer.width == width;
}

void check_elementwise(const Buffer& a, const Buffer& b, const Buffer& out) {
  require(holds_floats(a, 0, out.width) && holds_floats(b, a.capacity, out.width) && can_hold(out, a.capacity, a.width),
          "an elementwise operation's shapes differ");
}

void check_product(const Buffer& x, const Matrix& weights, const Buffer& out) {
  require(weights.ready() && x.width == weights.columns && x.quantized == weights.quantized() &&
              x.basis == weights.basis && is_writable(out) && out.capacity >= x.capacity &&
              (weights.activated() || !out.quantized),
          "a matmul's shapes differ");
}

const char* arithmetic_of(const Matrix& weights) {
  return with_block_type(weights.format, []<class Block>() {
    if constexpr (Quantized<Block>) return Block::kLevels == Levels::less_bias ? "int8" : "int4";
    return "float32";
  });
}

void add_work(Work& work, const Matrix& weights, int tokens) {
  work.bytes += tokens ? double(weights.bytes) / weights.copies : 0;
  work.macs += double(weights.outputs) * weights.columns * (weights.gated ? 2 : 1) * tokens;
  if (weights.up) add_work(work, *weights.up, tokens);
}

float* passed_row(const Step& step, int slot, int row, int width) {
  return step.passed.data() + (slot * step.rows.size() + row) * width;
}

double thread_cpu_seconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

Work attention_work(const Step& step, const KvCache& cache, const AttentionLayer& layer, const Attention& attention) {
  auto seen = [&](int position) { return layer.window ? std::min(position + 1, layer.window) : position + 1; };
  Work work;
  int64_t tokens_read = -attention.tokens_not_reread(step, layer);
  for (const Chunk& chunk : step.chunks) tokens_read += seen(chunk.start) + chunk.count - 1;
  work.bytes = 2. * cache.tile_bytes(layer.head_size) / kBlockSize * layer.kv_heads * tokens_read;
  for (const Row& row : step.rows) work.macs += 2. * layer.query_heads * layer.head_size * seen(row.position);
  return work;
}

// Each token reads the matrices for its key, decays and updates them, and reads them for its query. A chunk reads
// them from memory and writes them back once.
Work delta_rule_work(const Step& step, const DeltaRuleLayer& layer) {
  Work work;
  for (const Chunk& chunk : step.chunks) {
    const StateBlocks& state = chunk.state;
    work.bytes += double(layer.matrix_bytes()) * (!state.read.empty() + !state.write.empty() + state.snapshots.size());
    work.macs += 4. * layer.key_size * layer.value_width() * (chunk.replayed + chunk.count);
  }
  return work;
}

// Each chunk's logit rows are its last, so they make a chunk too.
Step only_logit_rows(const Step& step) {
  Step narrow;
  int last_chunk = -1;
  for (int index : step.logit_rows) {
    Row row = step.rows[index];
    if (std::exchange(last_chunk, row.chunk) != row.chunk) {
      const Chunk& whole = step.chunks[row.chunk];
      narrow.chunks.push_back(
          {int(narrow.rows.size()), row.position, whole.end() - row.position, whole.tables, whole.blocks});
    }
    row.chunk = int(narrow.chunks.size()) - 1;
    narrow.rows.push_back(row);
  }
  return narrow;
}

}  // namespace

Program::Program(std::shared_ptr<Pool> pool, std::shared_ptr<KvCache> cache, int tables, int max_tokens,
                 int max_logit_rows)
    : pool_(pool),
      cache_(cache),
      max_tokens_(max_tokens),
      max_logit_rows_(max_logit_rows),
      reach_(tables),
      samplers_(pool->threads()) {}

void Program::embed(Weights table, Tensor out) {
  lookup(table, out);
  given_columns_.push_back({0, out->width});
  operations_.push_back({"embed", [=](const Step& step) { copy_given(step, 0, *out); }});
}

void Program::lookup(Weights table, Tensor out) {
  require(table->ready() && !table->gated && holds_floats(*out, max_tokens_, table->columns), "embed: shapes differ");
  embedded_tokens_ = std::min(embedded_tokens_, table->outputs);
  operations_.push_back({"embed", [=, this](const Step& step) { TOKENMILL::lookup(*pool_, step, *table, *out); }});
}

void Program::looked_up(Tensor out) {
  require(holds_floats(*out, max_tokens_, out->width), "looked_up: shapes differ");
  size_t index = looked_up_widths_.size();
  looked_up_widths_.push_back(out->width);
  operations_.push_back({"embed", [=](const Step& step) {
                           out->rows = int(step.rows.size());
                           for (int row = 0; row < out->rows; row++)
                             std::copy_n(&step.looked_up[index][size_t(row) * out->width], out->width, out->row(row));
                         }});
}

void Program::image_features(int first, Tensor out) {
  require(first >= 0, "image_features: shapes differ");
  zeros(out);
  given_columns_.push_back({first, out->width});
  operations_.push_back({"embed", [=](const Step& step) { copy_given(step, first, *out); }});
}

void Program::zeros(Tensor out) {
  require(holds_floats(*out, max_tokens_, out->width), "zeros: shapes differ");
  operations_.push_back({"embed", [=](const Step& step) { TOKENMILL::zeros(step, *out); }});
}

void Program::rope_angles(Rope rope, Tensor out) {
  bool valid = rope.axes.empty() || rope.axes.size() == rope.frequencies.size();
  for (int axis : rope.axes) valid &= within(axis, std::tuple_size_v<decltype(Row::rope_position)>);
  require(valid && holds_floats(*out, max_tokens_, 2 * int(rope.frequencies.size())), "rope_angles: shapes differ");
  operations_.push_back({"rope", [=, this](const Step& step) { TOKENMILL::rope_angles(*pool_, step, rope, *out); }});
}

void Program::slice(Tensor x, int first, Tensor out) {
  require(!x->quantized && first >= 0 && first <= x->width - out->width && can_hold(*out, x->capacity, out->width),
          "slice: shapes differ");
  operations_.push_back({"copy", [=, this](const Step&) { TOKENMILL::slice(*pool_, *x, first, *out); }});
}

void Program::concat(Tensor a, Tensor b, Tensor out) {
  require(!a->quantized && holds_floats(*b, a->capacity, b->width) && can_hold(*out, a->capacity, a->width + b->width),
          "concat: shapes differ");
  operations_.push_back({"copy", [=, this](const Step&) {
                           map_rows(*pool_, a->rows, *out, [&](int row, float* to) {
                             std::copy_n(b->row(row), b->width, std::copy_n(a->row(row), a->width, to));
                           });
                         }});
}

void Program::add(Tensor a, Tensor b, Tensor out) {
  check_elementwise(*a, *b, *out);
  operations_.push_back({"elementwise", [=, this](const Step&) { TOKENMILL::add(*pool_, *a, *b, *out); }});
}

void Program::multiply(Tensor a, Tensor b, Tensor out) {
  check_elementwise(*a, *b, *out);
  operations_.push_back({"elementwise", [=, this](const Step&) { TOKENMILL::multiply(*pool_, *a, *b, *out); }});
}

void Program::scale(Tensor x, float factor, Tensor out) {
  check_elementwise(*x, *x, *out);
  operations_.push_back({"elementwise", [=, this](const Step&) { TOKENMILL::scale(*pool_, *x, factor, *out); }});
}

void Program::softcap(Tensor x, float cap) {
  require(!x->quantized && cap > 0, "softcap: the input is quantized, or the cap is not positive");
  operations_.push_back({"softcap", [=, this](const Step&) { TOKENMILL::softcap(*pool_, *x, cap); }});
}

void Program::sigmoid_gate(Tensor x, Tensor gate, Tensor out) {
  check_elementwise(*x, *x, *out);
  require(holds_floats(*gate, x->capacity, 1) || holds_floats(*gate, x->capacity, x->width),
          "sigmoid_gate: shapes differ");
  operations_.push_back({"elementwise", [=, this](const Step&) { TOKENMILL::sigmoid_gate(*pool_, *x, *gate, *out); }});
}

void Program::norm(Tensor x, Norm norm, Tensor out) {
  check_elementwise(*x, *x, *out);
  // A norm reads whole vectors, which must not reach into the next head.
  require(norm.width > 0 && (x->width == norm.width || (x->width % norm.width == 0 && norm.width % 16 == 0)),
          "norm: shapes differ");
  operations_.push_back({"norm", [=, this](const Step&) { norm_rows(*pool_, *x, norm, *out); }});
}

void Program::activate(Tensor x, UngatedActivation activation, Tensor out) {
  check_elementwise(*x, *x, *out);
  operations_.push_back({"elementwise", [=, this](const Step&) { TOKENMILL::activate(*pool_, *x, activation, *out); }});
}

void Program::add_norm(Tensor x, Update update, Tensor residual, std::optional<Norm> norm, Tensor out) {
  int width = x->width;
  require(!x->quantized && holds_floats(*residual, x->capacity, width) && can_hold(*out, x->capacity, width) &&
              (!norm || norm->width == width) && (!update.norm || update.norm->width == width),
          "add_norm: shapes differ");
  operations_.push_back(
      {"add and norm", [=, this](const Step&) { TOKENMILL::add_norm(*pool_, *x, update, *residual, norm, *out); }});
}

void Program::post_norm(Tensor x, Tensor residual, Norm norm, Tensor out) {
  require(holds_floats(*x, 0, norm.width) && holds_floats(*residual, x->capacity, norm.width) && is_writable(*out) &&
              out->width == norm.width && out->capacity >= x->capacity,
          "post_norm: shapes differ");
  operations_.push_back(
      {"add and norm", [=, this](const Step&) { TOKENMILL::post_norm(*pool_, *x, *residual, norm, *out); }});
}

void Program::linear(Tensor x, std::vector<Weights> stack, Tensor out) {
  std::vector<Product> products;
  int width = 0;
  for (const Weights& weights : stack) {
    check_product(*x, *weights, *out);
    require(width % kGroup == 0 && (!weights->activated() || stack.size() == 1),
            "linear: the matrices cannot be stacked");
    products.push_back({weights.get(), 0, 0, 0, width});
    width += weights->outputs;
  }
  require(width > 0 && width == out->width, "linear: shapes differ");
  auto run = [=, this](const Step&) mutable {
    for (Product& product : products) product.tokens = x->rows;
    matmul(*pool_, *x, products, *out, reading_);
  };
  auto work = [=](const Step&) {
    Work work;
    for (const Weights& weights : stack) add_work(work, *weights, x->rows);
    return work;
  };
  operations_.push_back({stack[0]->name + " matmul", run, work, arithmetic_of(*stack[0])});
}

void Program::experts(Tensor x, Tensor scores, Router router, Weights gate_up, Weights down, Tensor inputs,
                      Tensor inner, Tensor results, Tensor out) {
  int experts = gate_up->copies, active = router.active;
  require(router.expert_scales.empty() || int(router.expert_scales.size()) == experts, "experts: not each has a scale");
  require(active > 0 && active <= experts && down->copies == experts && holds_floats(*x, 0, inputs->width) &&
              holds_floats(*scores, x->capacity, experts) && inputs->capacity / active >= x->capacity &&
              inner->width == gate_up->outputs && holds_floats(*results, 0, down->outputs) &&
              holds_floats(*out, x->capacity, down->outputs),
          "experts: shapes differ");
  auto multiply = [&](Tensor from, Weights weights, Tensor to) {
    check_product(*from, *weights, *to);
    auto run = [=, this](const Step&) { matmul(*pool_, *from, routing_.products(*weights), *to, reading_); };
    auto work = [=, this](const Step&) {
      Work work;
      for (const Product& product : routing_.products(*weights)) add_work(work, *weights, product.tokens);
      return work;
    };
    return Operation{weights->name + " matmul", run, work, arithmetic_of(*weights)};
  };
  auto scatter = [=, this](const Step&) { routing_.scatter(*pool_, *scores, router, *x, *inputs); };
  auto gather = [=, this](const Step&) { routing_.gather(*pool_, *results, *out); };
  operations_.insert(
      operations_.end(),
      {{"routing", scatter}, multiply(inputs, gate_up, inner), multiply(inner, down, results), {"routing", gather}});
}

// Checks the layer, finds its heads in the cache, and notes how far back its table is read.
void Program::place(AttentionLayer& layer) {
  require(layer.head_size > 0 && layer.head_size % 16 == 0 && layer.head_size <= kMaxHeadSize, "unsupported head size");
  require(layer.kv_heads > 0 && layer.query_heads > 0 && layer.query_heads % layer.kv_heads == 0,
          "query heads must be a multiple of KV heads");
  require(within(layer.table, tables()) && layer.window >= 0 && layer.scale > 0 &&
              (layer.sinks.empty() || int(layer.sinks.size()) == layer.query_heads),
          "attention: the layer is invalid");
  for (auto* norm : {&layer.query_norm, &layer.key_norm, &layer.value_norm})
    require(!*norm || (*norm)->width == layer.head_size, "attention: a norm is not as wide as a head");
  require(!layer.logit_rows_only || !layer.stores_kv, "a layer that stores KV needs every row");
  narrows_ |= layer.logit_rows_only;
  layer.places = cache_->heads(layer.offset, layer.kv_heads, layer.head_size);
  reach_[layer.table] = std::max(reach_[layer.table], layer.window ? layer.window : std::numeric_limits<int>::max());
}

void Program::rope_and_store(Tensor qkv, Tensor angles, AttentionLayer layer) {
  place(layer);
  int heads = layer.query_heads;
  if (layer.stores_kv) heads += layer.kv_heads * (layer.k_equals_v ? 1 : 2);
  require(holds_floats(*qkv, max_rows(layer), heads * layer.head_size) &&
              holds_floats(*angles, max_rows(layer), std::min(angles->width, layer.head_size)),
          "rope_and_store: shapes differ");
  operations_.push_back({"rope", [=, this](const Step& step) {
                           TOKENMILL::rope_and_store(*pool_, rows_for(layer, step), *cache_, layer, *angles, *qkv);
                         }});
}

void Program::attend(Tensor queries, AttentionLayer layer, Tensor out) {
  place(layer);
  int width = layer.query_heads * layer.head_size, rows = max_rows(layer);
  require(holds_floats(*queries, rows, std::max(queries->width, width)) && can_hold(*out, rows, width),
          "attend: shapes differ");
  causal_ &= layer.causal;
  bidirectional_images_ |= layer.bidirectional_images;
  auto& attentions = layer.logit_rows_only ? logit_attentions_ : attentions_;
  std::tuple sizes{layer.query_heads, layer.kv_heads, layer.head_size};
  Attention* attention =
      &attentions.try_emplace(sizes, rows, layer.query_heads, layer.kv_heads, layer.head_size, pool_->threads())
           .first->second;
  operations_.push_back(
      {"attention",
       [=, this](const Step& step) { attention->run(*pool_, rows_for(layer, step), *cache_, layer, *queries, *out); },
       [=, this](const Step& step) { return attention_work(rows_for(layer, step), *cache_, layer, *attention); },
       kFastInt16 ? "int16" : "float32"});
}

// Checks the layer, and notes how far into a state it reaches.
void Program::place(const ConvLayer& layer) {
  int width = layer.width();
  bool valid = layer.history() > 0;
  for (auto& tap : layer.taps) valid &= int(tap.size()) == width;
  for (const Ring& ring : {layer.own, layer.snapshot})
    valid &= ring.rows >= layer.history() && ring.offset % sizeof(float) == 0 && ring.offset < ring.end(width);
  require(valid, "causal_conv: shapes differ");
  own_state_bytes_ = std::max(own_state_bytes_, layer.own.end(width));
  snapshot_bytes_ = std::max(snapshot_bytes_, layer.snapshot.end(width));
}

void Program::causal_conv(Tensor x, ConvLayer layer, Tensor out) {
  place(layer);
  require(holds_floats(*x, max_tokens_, layer.width()) && can_hold(*out, max_tokens_, layer.width()),
          "causal_conv: shapes differ");
  operations_.push_back(
      {"convolution", [=, this](const Step& step) { TOKENMILL::causal_conv(*pool_, step, *cache_, layer, *x, *out); }});
}

void Program::delta_rule(Tensor qkvz, Tensor ba, DeltaRuleLayer layer, Tensor out) {
  place(layer.conv);
  for (int size : {layer.key_size, layer.value_size})
    require(size > 0 && size % 16 == 0 && size <= kMaxDeltaHeadSize,
            "the delta rule's head sizes must be multiples of 16, up to 256");
  require(layer.history() < kMaxDeltaTaps, "the delta rule's convolution may have at most 16 taps");
  size_t heads = layer.key_head_of.size();
  bool valid = heads > 0 && layer.decay_rates.size() == heads && layer.decay_biases.size() == heads &&
               layer.norm.width == layer.value_size && layer.conv.width() == layer.conv_width();
  for (int key_head : layer.key_head_of) valid &= within(key_head, layer.key_heads);
  require(valid && holds_floats(*qkvz, max_tokens_, layer.conv_width() + layer.value_width()) &&
              holds_floats(*ba, max_tokens_, 2 * layer.value_heads()) &&
              can_hold(*out, max_tokens_, layer.value_width()) && (!out->quantized || layer.value_size % kGroup == 0),
          "delta_rule: shapes differ");

  // The rings follow the matrices, so a state that holds the former holds the latter.
  auto precedes = [&](size_t offset, const Ring& ring) {
    return offset % kCacheLine == 0 && offset < ring.offset && layer.matrix_bytes() <= ring.offset - offset;
  };
  int drafts = layer.gates.rows;
  require(precedes(layer.own_offset, layer.conv.own) && precedes(layer.snapshot_offset, layer.conv.snapshot) &&
              drafts >= 0 && layer.conv.own.rows >= layer.history() + drafts && layer.gate_row_floats >= ba->width &&
              layer.gates.offset == layer.conv.own.end(layer.conv_width()),
          "delta_rule: the state's layout is invalid");
  own_state_bytes_ = std::max(own_state_bytes_, layer.gates.end(layer.gate_row_floats));
  logged_drafts_ = std::min(drafts, logged_drafts_.value_or(drafts));

  auto rule = std::make_shared<DeltaRule>(std::move(layer));
  operations_.push_back({"delta rule",
                         [=, this](const Step& step) { rule->run(*pool_, step, *cache_, *qkvz, *ba, *out); },
                         [=](const Step& step) { return delta_rule_work(step, rule->layer); }, "float32"});
}

void Program::select_logit_rows(Tensor x, Tensor out) {
  require(x->capacity >= max_tokens_ && out->capacity >= max_logit_rows_ && out->width == x->width &&
              out->quantized == x->quantized && out->basis == x->basis,
          "select_logit_rows: shapes differ");
  operations_.push_back({"select rows", [=](const Step& step) { TOKENMILL::select_logit_rows(step, *x, *out); }});
}

void Program::check_passed(int slot, const Buffer& buffer) {
  passed_width_ = passed_width_ ? passed_width_ : buffer.width;
  require(slot >= 0 && holds_floats(buffer, max_tokens_, passed_width_), "passing: shapes differ");
  passed_slots_ = std::max(passed_slots_, slot + 1);
}

void Program::receive(int slot, Tensor out) {
  check_passed(slot, *out);
  operations_.push_back({"passing", [=](const Step& step) {
                           out->rows = int(step.rows.size());
                           for (int row = 0; row < out->rows; row++)
                             std::copy_n(passed_row(step, slot, row, out->width), out->width, out->row(row));
                         }});
}

void Program::send(int slot, Tensor x) {
  check_passed(slot, *x);
  operations_.push_back({"passing", [=](const Step& step) {
                           for (int row = 0; row < int(step.rows.size()); row++)
                             std::copy_n(x->row(row), x->width, passed_row(step, slot, row, x->width));
                         }});
}

void Program::sample(Tensor logits) {
  require(holds_floats(*logits, max_logit_rows_, logits->width), "the logits must be floats");
  logits_ = logits;
  operations_.push_back({"sampling", [=, this](const Step& step) {
                           draws_.resize(step.requests.size());
                           pool_->for_each(int(draws_.size()), [&](int row, int thread) {
                             draws_[row] = samplers_[thread].draw(logits->row(row), logits->width, step.requests[row]);
                           });
                         }});
}

const Buffer& Program::logits() const {
  require(logits_ != nullptr, "the program has no logits");
  return *logits_;
}

void check_tokens(const SampleRequest& request, int vocabulary) {
  bool valid = request.given < vocabulary;
  for (auto [token, bias] : request.bias) valid &= within(token, vocabulary);
  for (int token : request.banned) valid &= within(token, vocabulary);
  for (auto [token, count] : request.seen) valid &= within(token, vocabulary);
  require(valid, "a token is outside the vocabulary");
}

void Program::check_state(const Chunk& chunk) const {
  const StateBlocks& state = chunk.state;
  if (state.read.empty() && state.write.empty() && state.snapshots.empty()) return;
  auto check_blocks = [&](const std::vector<int>& blocks, size_t bytes) {
    require(blocks.size() * cache_->block_bytes >= bytes, "a state has too few blocks");
    for (int block : blocks) require(within(block, cache_->blocks), "a block is outside the cache");
  };
  check_blocks(state.write, own_state_bytes_);
  require(!state.read.empty() || chunk.start == 0, "a chunk after the first has no state to read");
  if (!state.read.empty()) check_blocks(state.read, snapshot_bytes_);
  if (logged_drafts_) {
    require(chunk.drafted >= 0 && chunk.drafted <= std::min(*logged_drafts_, chunk.count),
            "a chunk has more drafts than its state can take back");
    require(chunk.replayed >= 0 && chunk.replayed <= (state.continues() ? std::min(*logged_drafts_, chunk.start) : 0),
            "a chunk replays more drafts than its state has logged");
  }
  for (auto& [position, blocks] : state.snapshots) {
    require(position > chunk.start && position <= chunk.start + chunk.count, "a snapshot lies outside its chunk");
    check_blocks(blocks, snapshot_bytes_);
  }
}

void Program::check_given(const Step& step) const {
  for (const Given& given : step.given)
    for (auto [first, count] : given_columns_) {
      int width = given.width ? given.width : count;
      require(first <= width - count, "an image's embeddings are narrower than the model reads");
      require(given.first_row >= 0 && given.values.size() % width == 0 &&
                  given.first_row + given.values.size() / width <= step.rows.size(),
              "given embeddings do not fit the step");
    }
  bool valid = step.looked_up.size() == looked_up_widths_.size();
  for (size_t index = 0; valid && index < step.looked_up.size(); index++)
    valid = step.looked_up[index].size() == step.rows.size() * looked_up_widths_[index];
  require(valid, "what was looked up does not fit the step");
}

void Program::check(const Step& step) const {
  require(int(step.rows.size()) <= max_tokens_, "the step has too many tokens");
  require(int(step.logit_rows.size()) <= max_logit_rows_, "the step has too many logit rows");
  for (const Row& row : step.rows) require(within(row.token, embedded_tokens_), "a token is outside the vocabulary");
  for (const Row& row : step.rows)
    require(!bidirectional_images_ || row.visible_end <= step.chunks[row.chunk].end(),
            "a chunk ends inside an image whose tokens attend to each other");
  check_given(step);
  for (const Chunk& chunk : step.chunks) {
    int end = ceil_div(chunk.start + chunk.count, kBlockSize);
    require(chunk.blocks.size() >= size_t(end) * tables(), "a chunk has too few blocks");
    for (int table = 0; table < tables(); table++)
      for (int index = std::max(0, chunk.start + 1 - reach_[table]) / kBlockSize; index < end; index++)
        require(within(chunk.block(table, index * kBlockSize), cache_->blocks), "a block is outside the cache");
    if (own_state_bytes_) check_state(chunk);
  }
  require(step.passed.size() == passed_slots_ * step.rows.size() * passed_width_,
          "what is passed does not fit the step");
  if (!logits_) return;
  for (const SampleRequest& request : step.requests) check_tokens(request, logits_->width);
}

const std::vector<Draw>& Program::run(const Step& step) {
  check(step);
  for (auto& [sizes, attention] : attentions_) attention.plan(step, pool_->threads(), causal_);
  if (narrows_) logit_step_ = only_logit_rows(step);
  for (auto& [sizes, attention] : logit_attentions_) attention.plan(logit_step_, pool_->threads(), causal_);
  // A larger step reads this way only for its logit rows and its less used experts, so its time is no trial.
  bool few = step.rows.size() <= kTileTokens;
  ReadingTrial& trial = trials_[few ? step.rows.size() : 1];
  reading_ = few ? trial.next() : trial.best();
  double start = now();
  if (timings_.empty()) {
    for (const Operation& operation : operations_) operation.run(step);
  } else {
    run_timed(step);
  }
  if (few) trial.record(now() - start);
  return draws_;
}

const std::vector<Operation>& Program::start_timing() {
  pool_->start_timing();
  timings_.resize(operations_.size());
  return operations_;
}

void Program::run_timed(const Step& step) {
  double cpu = thread_cpu_seconds(), start = now(), help = pool_->help();
  for (size_t index = 0; index < operations_.size(); index++) {
    pool_->first_items = 0;
    operations_[index].run(step);
    double end = now(), helped = pool_->help(), working = (end - start + helped - help) / pool_->threads();
    timings_[index] = {start, end - start, std::max(0., end - start - working), operations_[index].work(step),
                       double(std::max(1, pool_->first_items))};
    start = end, help = helped;
  }
  cpu_seconds_ = thread_cpu_seconds() - cpu;
}

}  // namespace TOKENMILL
