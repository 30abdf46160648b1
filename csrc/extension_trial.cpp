#include <random>

#include "extension.h"

namespace TOKENMILL {
namespace {

constexpr int kOutputs = 2 * kGroup;
// Several spans of groups, the last of them short.
constexpr int kColumns = 40 * kGroup;

std::vector<float> random_floats(size_t count, unsigned seed) {
  std::minstd_rand random(seed);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> values(count);
  for (float& value : values) value = uniform(random);
  return values;
}

void pack_random_floats(Pool& pool, Matrix& weights) {
  std::vector<float> values = random_floats(kOutputs * kColumns, 3);
  weights.pack(pool, 0, 0, {{values.data(), Format::float32, kOutputs, kColumns, {}}});
}

// Any bytes are valid codes, and every kind of field can hold the whole numbers from 1 to 15.
template <Quantized Block>
void pack_random_codes(Pool& pool, Matrix& weights) {
  std::minstd_rand random;
  if constexpr (HasCodebook<Block>) {
    auto codebook = std::make_shared<Codebook>();
    for (auto& entry : codebook->entries) entry = uint16_t(random());
    for (auto& level : codebook->levels) level = uint8_t(random());
    weights.codebook = codebook;
  }
  std::vector<uint8_t> codes(kOutputs * kColumns);
  for (auto& code : codes) code = uint8_t(random());
  std::vector<float> values(kOutputs * weights.groups * Block::kParts);
  for (float& value : values) value = float(1 + random() % 15);

  Source source{codes.data(), weights.format, kOutputs, kColumns, {}};
  for (int count : Block::kFields)
    source.fields.push_back(std::span(values).last(kOutputs * weights.groups / Block::kGroups * count));
  if constexpr (HasRowScales<Block>) source.fields[1] = std::span(values).first(kOutputs);
  weights.pack(pool, 0, 0, {source});
}

}  // namespace

ExtensionTrial::ExtensionTrial(Format format)
    : weights_(format, 1, kOutputs, kColumns, false, random_floats(kOutputs, 1)),
      x_(kMaxTokens, kColumns, is_quantized(format)),
      out_(kMaxTokens, kOutputs, false) {
  require(find_extension_kernel(format), "the extension has no kernel for this format");
  weights_.memory = allocate(weights_.bytes);
  with_block_type(format, [&]<class Block>() {
    if constexpr (Quantized<Block>) {
      x_.basis = weights_.basis = std::make_shared<Basis>(Basis{std::vector<float>(kColumns, 1), false, true});
      pack_random_codes<Block>(pool_, weights_);
    } else {
      pack_random_floats(pool_, weights_);
    }
  });
  std::vector<float> inputs = random_floats(kMaxTokens * kColumns, 2);
  for (int token = 0; token < kMaxTokens; token++) x_.put(token, 0, x_.groups, &inputs[token * kColumns]);
}

double ExtensionTrial::run(int tokens, bool use_extension) {
  require(tokens > 0 && tokens <= kMaxTokens, "the trial has no such number of tokens");
  weights_.extension_min_tokens = use_extension ? std::optional(1) : std::nullopt;
  x_.rows = tokens;
  // Or a kernel that wrote nothing would seem to agree with the one before it.
  std::fill_n(out_.row(0), tokens * kOutputs, 0.f);
  Product product{&weights_, 0, 0, tokens, 0};
  double start = now();
  matmul(pool_, x_, {&product, 1}, out_, Reading::near);
  return now() - start;
}

std::vector<float> ExtensionTrial::outputs() const { return {out_.row(0), out_.row(out_.rows)}; }

}  // namespace TOKENMILL
