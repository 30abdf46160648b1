#include "program.h"

#include <ctime>
#include <stdexcept>

namespace TOKENMILL {
namespace {

void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(fault);
}

bool within(int index, int size) { return index >= 0 && index < size; }

bool is_writable(const Buffer& buffer) { return !buffer.quantized || buffer.basis; }

bool holds_floats(const Buffer& buffer, int rows, int width) {
  return !buffer.quantized && buffer.capacity >= rows && buffer.width == width;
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
    work.bytes += 2. * cache.tile_bytes / kBlockSize * cache.heads * (seen(chunk.start) + chunk.count - 1);
  for (const Row& row : step.rows) work.macs += 2. * layer.query_heads * cache.head_size * seen(row.position);
  return work;
}

}  // namespace

Program::Program(std::shared_ptr<Pool> pool, std::shared_ptr<KvCache> cache, int query_heads, int max_tokens,
                 int max_logit_rows)
    : pool_(pool),
      cache_(cache),
      query_heads_(query_heads),
      max_tokens_(max_tokens),
      max_logit_rows_(max_logit_rows),
      attention_(max_tokens, query_heads, cache->head_size, pool->threads()),
      samplers_(pool->threads()) {
  require(cache->head_size % 16 == 0 && cache->head_size <= kMaxHeadSize, "unsupported head size");
  require(cache->heads > 0 && query_heads % cache->heads == 0, "query heads must be a multiple of KV heads");
}

void Program::embed(Weights table, Tensor out) {
  require(!table->gated && holds_floats(*out, max_tokens_, table->columns), "embed: shapes differ");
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

void Program::add_norm(Tensor x, Tensor residual, Norm norm, Tensor out) {
  require(holds_floats(*x, 0, norm.width) && holds_floats(*residual, x->capacity, norm.width) && is_writable(*out) &&
              out->width == norm.width && out->capacity >= x->capacity,
          "add_norm: shapes differ");
  operations_.push_back(
      {"add and norm", [=, this](const Step&) { TOKENMILL::add_norm(*pool_, *x, *residual, norm, *out); }});
}

void Program::linear(Tensor x, Weights weights, Tensor out) {
  require(x->width == weights->columns && x->quantized == weights->quantized() && x->basis == weights->basis &&
              is_writable(*out) && out->width == weights->outputs && out->capacity >= x->capacity &&
              (weights->gated || !out->quantized),
          "linear: shapes differ");
  operations_.push_back({weights->name + " matmul",
                         [=, this](const Step&) { matmul(*pool_, *x, *weights, *out, reading_); },
                         [=](const Step&) {
                           double products = double(weights->outputs) * weights->columns * (weights->gated ? 2 : 1);
                           return Work{x->rows ? double(weights->bytes) : 0, products * x->rows};
                         },
                         !weights->quantized()             ? "float32"
                         : weights->format == Format::int4 ? "int4"
                                                           : "int8"});
}

void Program::attention(Tensor qkv, Tensor angles, Layer layer, Tensor out) {
  int size = cache_->head_size;
  require(holds_floats(*qkv, max_tokens_, (query_heads_ + 2 * cache_->heads) * size) &&
              holds_floats(*angles, max_tokens_, size) && out->width == query_heads_ * size && is_writable(*out) &&
              out->capacity >= max_tokens_ && layer->query_heads == query_heads_ &&
              within(layer->layer, cache_->layers) && layer->window >= 0 && layer->scale > 0,
          "attention: shapes differ");
  for (auto* norm : {&layer->query_norm, &layer->key_norm})
    require(!*norm || (*norm)->width == size, "attention: a norm is not as wide as a head");
  operations_.push_back(
      {"rope", [=, this](const Step& step) { rope_and_store(*pool_, step, *cache_, *layer, *angles, *qkv); }});
  operations_.push_back({"attention",
                         [=, this](const Step& step) { attention_.run(*pool_, step, *cache_, *layer, *qkv, *out); },
                         [=, this](const Step& step) { return attention_work(step, *cache_, *layer); }, "float32"});
}

void Program::select_logit_rows(Tensor x, Tensor out) {
  require(x->capacity >= max_tokens_ && out->capacity >= max_logit_rows_ && out->width == x->width &&
              out->quantized == x->quantized && out->basis == x->basis,
          "select_logit_rows: shapes differ");
  operations_.push_back({"select rows", [=](const Step& step) { TOKENMILL::select_logit_rows(step, *x, *out); }});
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

void Program::check(const Step& step) const {
  require(int(step.rows.size()) <= max_tokens_, "the step has too many tokens");
  require(int(step.logit_rows.size()) <= max_logit_rows_, "the step has too many logit rows");
  for (const Row& row : step.rows) require(within(row.token, embedded_tokens_), "a token is outside the vocabulary");
  for (const Chunk& chunk : step.chunks) {
    require(int(chunk.blocks.size()) * kBlockSize >= chunk.start + chunk.count, "a chunk has too few blocks");
    for (int block : chunk.blocks) require(within(block, cache_->blocks), "a block is outside the cache");
  }
  for (const SampleRequest& request : step.requests) check_tokens(request, logits().width);
}

const std::vector<Draw>& Program::run(const Step& step) {
  check(step);
  attention_.plan(step, cache_->heads, pool_->threads());
  // A larger step reads this way only for its few logit rows, which its time says nothing about.
  bool few = step.rows.size() <= kTileTokens;
  ReadingTrial& trial = trials_[few ? step.rows.size() : 1];
  reading_ = trial.next();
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
