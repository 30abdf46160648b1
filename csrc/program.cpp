#include "program.h"

#include <ctime>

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

Work attention_work(const Step& step, const KvCache& cache, const AttentionLayer& layer) {
  auto seen = [&](int position) { return layer.window ? std::min(position + 1, layer.window) : position + 1; };
  Work work;
  for (const Chunk& chunk : step.chunks)
    work.bytes +=
        2. * cache.tile_bytes(layer.head_size) / kBlockSize * layer.kv_heads * (seen(chunk.start) + chunk.count - 1);
  for (const Row& row : step.rows) work.macs += 2. * layer.query_heads * layer.head_size * seen(row.position);
  return work;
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
  require(table->ready() && !table->gated && holds_floats(*out, max_tokens_, table->columns), "embed: shapes differ");
  embedded_width_ = embedded_width_ ? embedded_width_ : out->width;
  require(embedded_width_ == out->width, "embed: the tables' widths differ");
  embedded_tokens_ = std::min(embedded_tokens_, table->outputs);
  operations_.push_back({"embed", [=, this](const Step& step) { TOKENMILL::embed(*pool_, step, *table, *out); }});
}

void Program::zeros(Tensor out) {
  require(holds_floats(*out, max_tokens_, out->width), "zeros: shapes differ");
  operations_.push_back({"embed", [=](const Step& step) { TOKENMILL::zeros(step, *out); }});
}

void Program::rope_angles(std::vector<float> frequencies, float scale, Tensor out) {
  require(holds_floats(*out, max_tokens_, 2 * int(frequencies.size())), "rope_angles: shapes differ");
  operations_.push_back(
      {"rope", [=, this](const Step& step) { TOKENMILL::rope_angles(*pool_, step, frequencies, scale, *out); }});
}

void Program::slice(Tensor x, int first, Tensor out) {
  require(!x->quantized && first >= 0 && first <= x->width - out->width && can_hold(*out, x->capacity, out->width),
          "slice: shapes differ");
  operations_.push_back({"copy", [=, this](const Step&) { TOKENMILL::slice(*pool_, *x, first, *out); }});
}

void Program::add(Tensor a, Tensor b, Tensor out) {
  check_elementwise(*a, *b, *out);
  operations_.push_back({"elementwise", [=, this](const Step&) { TOKENMILL::add(*pool_, *a, *b, *out); }});
}

void Program::multiply(Tensor a, Tensor b, Tensor out) {
  check_elementwise(*a, *b, *out);
  operations_.push_back({"elementwise", [=, this](const Step&) { TOKENMILL::multiply(*pool_, *a, *b, *out); }});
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

void Program::add_norm(Tensor x, std::optional<Norm> first, float scale, Tensor residual, Norm norm, Tensor out) {
  require(holds_floats(*x, 0, norm.width) && holds_floats(*residual, x->capacity, norm.width) && is_writable(*out) &&
              out->width == norm.width && out->capacity >= x->capacity && (!first || first->width == norm.width),
          "add_norm: shapes differ");
  operations_.push_back({"add and norm", [=, this](const Step&) {
                           TOKENMILL::add_norm(*pool_, *x, first, scale, *residual, norm, *out);
                         }});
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

void Program::experts(Tensor x, Tensor scores, int active, bool normalized, Weights gate_up, Weights down,
                      Tensor inputs, Tensor inner, Tensor results, Tensor out) {
  int experts = gate_up->copies;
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
  auto scatter = [=, this](const Step&) { routing_.scatter(*pool_, *scores, active, normalized, *x, *inputs); };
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
  for (auto* norm : {&layer.query_norm, &layer.key_norm})
    require(!*norm || (*norm)->width == layer.head_size, "attention: a norm is not as wide as a head");
  layer.places = cache_->heads(layer.offset, layer.kv_heads, layer.head_size);
  reach_[layer.table] = std::max(reach_[layer.table], layer.window ? layer.window : std::numeric_limits<int>::max());
}

void Program::rope_and_store(Tensor qkv, Tensor angles, AttentionLayer layer) {
  place(layer);
  int query_width = layer.query_heads * layer.head_size, kv_width = layer.kv_heads * layer.head_size;
  require(
      (holds_floats(*qkv, max_tokens_, query_width + 2 * kv_width) || holds_floats(*qkv, max_tokens_, query_width)) &&
          holds_floats(*angles, max_tokens_, std::min(angles->width, layer.head_size)),
      "rope_and_store: shapes differ");
  operations_.push_back({"rope", [=, this](const Step& step) {
                           TOKENMILL::rope_and_store(*pool_, step, *cache_, layer, *angles, *qkv);
                         }});
}

void Program::attend(Tensor queries, AttentionLayer layer, Tensor out) {
  place(layer);
  int width = layer.query_heads * layer.head_size;
  require(holds_floats(*queries, max_tokens_, std::max(queries->width, width)) && can_hold(*out, max_tokens_, width),
          "attend: shapes differ");
  causal_ &= layer.causal;
  std::tuple sizes{layer.query_heads, layer.kv_heads, layer.head_size};
  Attention* attention =
      &attentions_.try_emplace(sizes, max_tokens_, layer.query_heads, layer.kv_heads, layer.head_size, pool_->threads())
           .first->second;
  operations_.push_back({"attention",
                         [=, this](const Step& step) { attention->run(*pool_, step, *cache_, layer, *queries, *out); },
                         [=, this](const Step& step) { return attention_work(step, *cache_, layer); }, "float32"});
}

void Program::causal_conv(Tensor x, ConvLayer layer, Tensor out) {
  int width = int(layer.bias.size());
  bool valid = layer.history() > 0 && holds_floats(*x, max_tokens_, width) && can_hold(*out, max_tokens_, width);
  for (auto& tap : layer.taps) valid &= int(tap.size()) == width;
  for (const Ring& ring : {layer.own, layer.snapshot})
    valid &= ring.rows >= layer.history() && ring.offset % sizeof(float) == 0 && ring.offset < ring.end(width);
  require(valid, "causal_conv: shapes differ");
  own_state_bytes_ = std::max(own_state_bytes_, layer.own.end(width));
  snapshot_bytes_ = std::max(snapshot_bytes_, layer.snapshot.end(width));
  operations_.push_back(
      {"convolution", [=, this](const Step& step) { TOKENMILL::causal_conv(*pool_, step, *cache_, layer, *x, *out); }});
}

void Program::select_logit_rows(Tensor x, Tensor out) {
  require(x->capacity >= max_tokens_ && out->capacity >= max_logit_rows_ && out->width == x->width &&
              out->quantized == x->quantized && out->basis == x->basis,
          "select_logit_rows: shapes differ");
  operations_.push_back({"select rows", [=](const Step& step) { TOKENMILL::select_logit_rows(step, *x, *out); }});
}

void Program::check_passed(int slot, const Buffer& buffer) {
  passed_width_ = passed_width_ ? passed_width_ : buffer.width;
  require(within(slot, kPassedSlots) && holds_floats(buffer, max_tokens_, passed_width_), "passing: shapes differ");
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
  for (int token : request.history) valid &= within(token, vocabulary);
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
  for (auto& [position, blocks] : state.snapshots) {
    require(position > chunk.start && position <= chunk.start + chunk.count, "a snapshot lies outside its chunk");
    check_blocks(blocks, snapshot_bytes_);
  }
}

void Program::check(const Step& step) const {
  require(int(step.rows.size()) <= max_tokens_, "the step has too many tokens");
  require(int(step.logit_rows.size()) <= max_logit_rows_, "the step has too many logit rows");
  for (const Row& row : step.rows) require(within(row.token, embedded_tokens_), "a token is outside the vocabulary");
  // Only a pipeline's first stage embeds.
  for (const Given& given : step.given)
    require(!embedded_width_ || (given.first_row >= 0 && given.values.size() % embedded_width_ == 0 &&
                                 given.first_row + given.values.size() / embedded_width_ <= step.rows.size()),
            "given embeddings do not fit the step");
  for (const Chunk& chunk : step.chunks) {
    int end = ceil_div(chunk.start + chunk.count, kBlockSize);
    require(chunk.blocks.size() >= size_t(end) * tables(), "a chunk has too few blocks");
    for (int table = 0; table < tables(); table++)
      for (int index = std::max(0, chunk.start + 1 - reach_[table]) / kBlockSize; index < end; index++)
        require(within(chunk.block(table, index * kBlockSize), cache_->blocks), "a block is outside the cache");
    if (own_state_bytes_) check_state(chunk);
  }
  require(step.passed.size() == kPassedSlots * step.rows.size() * passed_width_,
          "what is passed does not fit the step");
  if (!logits_) return;
  for (const SampleRequest& request : step.requests) check_tokens(request, logits_->width);
}

const std::vector<Draw>& Program::run(const Step& step) {
  check(step);
  for (auto& [sizes, attention] : attentions_) attention.plan(step, pool_->threads(), causal_);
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
