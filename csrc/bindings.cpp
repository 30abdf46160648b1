// The Python face of the kernels. Steps arrive as the plain data of tokenmill.backends.step.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "ceilings.h"
#include "extension.h"
#include "numa.h"
#include "program.h"

namespace nb = nanobind;

namespace TOKENMILL {

void bind_calibration(nb::module_& module);

namespace {

template <class Element>
using Array2D = nb::ndarray<Element, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

template <size_t N>
struct Name {
  constexpr Name(const char (&from)[N]) { std::copy_n(from, N, text); }
  char text[N];
};

// Each name is made once: a step reads a score of them, with cold caches.
template <class T, Name name>
T get(nb::handle object) {
  static PyObject* key = PyUnicode_InternFromString(name.text);
  return nb::cast<T>(nb::getattr(object, nb::handle(key)));
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
    names.push_back("avx512");
  if (avx2) names.push_back("avx2");
#elif defined(__aarch64__) && defined(__linux__)
  // The compiler may use all of Armv8.2, which every processor with the dot product has.
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.push_back("neon");
#elif defined(__aarch64__) && defined(__APPLE__)
  names.push_back("neon");
#endif
  names.push_back("portable");
  return names;
}

// The request for the token at `position`: scored if the chunk already knows it, else drawn.
SampleRequest read_request(nb::handle chunk, int position) {
  nb::object sampling = get<nb::object, "sampling">(chunk);
  auto tokens = get<nb::list, "tokens">(chunk);
  SampleRequest request;
  request.position = position;
  request.logprobs = get<std::optional<int>, "logprobs">(sampling).value_or(-1);
  int row = position - int(tokens.size()) + get<int, "drafted">(chunk);
  if (row < 0) {
    request.given = nb::cast<int>(tokens[position]);
    request.logprobs = get<std::optional<int>, "prompt_logprobs">(sampling).value_or(-1);
    return request;
  }
  request.temperature = get<float, "temperature">(sampling);
  request.top_p = get<float, "top_p">(sampling);
  request.min_p = get<float, "min_p">(sampling);
  request.top_k = get<int, "top_k">(sampling);
  request.repetition_penalty = get<float, "repetition_penalty">(sampling);
  request.presence_penalty = get<float, "presence_penalty">(sampling);
  request.frequency_penalty = get<float, "frequency_penalty">(sampling);
  request.seed = get<uint64_t, "seed">(sampling);
  request.bias = get<decltype(request.bias), "logit_bias">(sampling);
  request.banned = get<std::vector<int>, "banned">(chunk);
  auto masks = get<nb::object, "masks">(chunk);
  if (size_t(row) < nb::len(masks) && !masks[row].is_none()) {
    auto mask = nb::cast<nb::bytes>(masks[row]);
    request.allowed.resize(mask.size() / 4 + 1);
    std::memcpy(request.allowed.data(), mask.data(), mask.size());
  }
  if (request.repetition_penalty != 1 || request.presence_penalty != 0 || request.frequency_penalty != 0) {
    for (auto [token, count] : nb::cast<nb::dict>(chunk.attr("counts_before")(position)))
      request.seen.push_back({nb::cast<int>(token), nb::cast<int>(count)});
  }
  return request;
}

nb::tuple to_python(const Draw& draw) {
  nb::list top;
  for (auto [logprob, token] : draw.top) top.append(nb::make_tuple(token, logprob));
  return nb::make_tuple(draw.token, draw.logprob, top);
}

StateBlocks read_state_blocks(nb::handle state) {
  if (state.is_none()) return {};
  return {get<std::vector<int>, "read">(state), get<std::vector<int>, "write">(state),
          get<decltype(StateBlocks::snapshots), "snapshots">(state)};
}

// Moves a chunk's rows to where its request's images put them, as `Chunk.rope_position` and `visible_end` do.
void place_among_images(nb::handle images, std::span<Row> rows) {
  int previous_end = 0, shift = 0;
  for (nb::handle image : images) {
    int start = get<int, "start">(image), end = get<int, "end">(image), width = get<int, "grid_width">(image);
    require(start >= previous_end && end >= start && width >= 0, "a request's images overlap, or are out of order");
    int time = start + shift;
    shift += get<int, "num_rope_positions">(image) - (end - start);
    for (Row& row : rows) {
      int index = row.position - start;
      if (row.position >= end) {
        row.rope_position.fill(row.position + shift);
      } else if (index >= 0) {
        row.visible_end = end;
        if (width) row.rope_position = {time, time + index / width, time + index % width};
      }
    }
    previous_end = end;
  }
}

nb::list run(Program& program, nb::list chunks, nb::ndarray<float, nb::c_contig, nb::device::cpu> passed,
             const std::vector<Array2D<const float>>& looked_up) {
  Step step;
  for (auto& rows : looked_up) step.looked_up.emplace_back(rows.data(), rows.size());
  if (passed.is_valid()) step.passed = {passed.data(), passed.size()};
  for (nb::handle chunk : chunks) {
    auto tokens = get<nb::list, "tokens">(chunk);
    int start = get<int, "start">(chunk), end = get<int, "end">(chunk), logit_rows = get<int, "logit_rows">(chunk);
    if (start < 0 || start >= end || end > int(tokens.size()) || logit_rows > end - start)
      throw std::invalid_argument("a chunk lies outside its tokens");
    int first_row = int(step.rows.size());
    for (int position = start; position < end; position++)
      step.rows.push_back({nb::cast<int>(tokens[position]),
                           position,
                           int(step.chunks.size()),
                           position + 1,
                           {position, position, position}});
    place_among_images(get<nb::object, "images">(chunk), std::span(step.rows).subspan(first_row));
    for (nb::handle pair : get<nb::object, "embeddings">(chunk)) {
      auto [position, bytes] = nb::cast<std::pair<int, nb::bytes>>(pair);
      require(position >= start && position < end, "given embeddings lie outside their chunk");
      auto& given =
          step.given.emplace_back(Given{first_row + position - start, get<int, "embedding_width">(chunk), {}});
      given.values.resize(bytes.size() / sizeof(float));
      std::copy_n(bytes.c_str(), given.values.size() * sizeof(float), reinterpret_cast<char*>(given.values.data()));
    }
    for (int position = end - logit_rows; position < end; position++) {
      step.logit_rows.push_back(first_row + position - start);
      step.requests.push_back(read_request(chunk, position + 1));
    }
    step.chunks.push_back({first_row, start, end - start, program.tables(), get<std::vector<int>, "blocks">(chunk)});
    Chunk& added = step.chunks.back();
    added.state = read_state_blocks(get<nb::object, "state">(chunk));
    // Without a state, there is nothing to take back or to replay.
    if (added.state.write.empty()) continue;
    added.drafted = get<int, "drafted">(chunk);
    added.replayed = get<int, "num_replayed">(chunk);
  }
  std::vector<Draw> draws;
  {
    nb::gil_scoped_release unlocked;
    draws = program.run(step);
  }
  nb::list result;
  for (const Draw& draw : draws) result.append(to_python(draw));
  return result;
}

// The sampler alone, on given logits, for checking against the reference.
nb::tuple sample(std::vector<float> logits, nb::handle chunk) {
  int vocabulary = int(logits.size());
  logits.resize(round_up(vocabulary, kLanes));
  SampleRequest request = read_request(chunk, get<int, "end">(chunk));
  check_tokens(request, vocabulary);
  return to_python(Sampler().draw(logits.data(), vocabulary, request));
}

void make_matrix(Matrix* matrix, Format format, int copies, int outputs, int columns, bool gated,
                 nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu> biases) {
  new (matrix) Matrix(format, copies, outputs, columns, gated, {biases.data(), biases.data() + biases.size()});
}

using Part = std::tuple<Format, Array2D<const uint8_t>, std::vector<Array2D<const float>>>;

void pack(Matrix& matrix, Pool& pool, int copy, int first_band, const std::vector<Part>& parts) {
  std::vector<Source> sources;
  for (auto& [format, bytes, fields] : parts) {
    int width = is_quantized(format) ? 1 : format == Format::float32 ? 4 : 2;
    sources.push_back({bytes.data(), format, int(bytes.shape(0)), int(bytes.shape(1)) / width, {}});
    for (auto& field : fields) sources.back().fields.emplace_back(field.data(), field.size());
  }
  nb::gil_scoped_release unlocked;
  matrix.pack(pool, copy, first_band, sources);
}

// The memory may be a read-only map of what was packed before.
void attach(Matrix& matrix, nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu> memory,
            std::shared_ptr<Basis> basis) {
  require(memory.size() == matrix.bytes && reinterpret_cast<uintptr_t>(memory.data()) % kCacheLine == 0,
          "the memory is not aligned, or not the size of the matrix");
  require(!basis || int(basis->scales.size()) == matrix.groups * kGroup, "the basis is not as wide as the matrix");
  auto* start = reinterpret_cast<std::byte*>(const_cast<uint8_t*>(memory.data()));
  matrix.memory = Memory(start, [memory](std::byte*) {});
  matrix.basis = basis;
  if (basis) basis->paired |= takes_paired_inputs(matrix.format);
}

void copy_logits(const Program& program, Array2D<float> to) {
  const Buffer& logits = program.logits();
  if (int(to.shape(0)) != logits.rows || int(to.shape(1)) != logits.width)
    throw std::invalid_argument("the array is not the shape of the last step's logits");
  for (int row = 0; row < logits.rows; row++)
    std::copy_n(logits.row(row), logits.width, to.data() + size_t(row) * logits.width);
}

// Copies one block out of the cache, or into it.
template <bool kOut>
void copy_block(const KvCache& cache, int block,
                nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu> packed) {
  if (block < 0 || block >= cache.blocks || packed.size() != cache.block_bytes)
    throw std::invalid_argument("there is no such block, or the array is not the size of one");
  nb::gil_scoped_release unlocked;
  for (size_t index = 0, stripes = cache.block_bytes / cache.stripe_bytes; index < stripes; index++) {
    // Stripes are too short and too far apart for the processor to fetch ahead by itself.
    std::byte* next = cache.at(block, {std::min(index + 1, stripes - 1), 0});
    for (size_t line = 0; line < cache.stripe_bytes; line += 64) __builtin_prefetch(next + line, !kOut);
    void *stripe = cache.at(block, {index, 0}), *copy = packed.data() + index * cache.stripe_bytes;
    std::memcpy(kOut ? copy : stripe, kOut ? stripe : copy, cache.stripe_bytes);
  }
}

// The same memory, to be filled for this matrix.
Buffer input_of(Buffer buffer, const Matrix& matrix) {
  if (buffer.width != matrix.columns) throw std::invalid_argument("the buffer is not as wide as the matrix");
  buffer.basis = matrix.basis;
  return buffer;
}

nb::list start_timing(Program& program) {
  nb::list labels;
  for (auto& operation : program.start_timing()) labels.append(nb::make_tuple(operation.name, operation.arithmetic));
  return labels;
}

nb::bytes timings(const Program& program) {
  return nb::bytes(program.timings().data(), program.timings().size() * sizeof(Timing));
}

nb::tuple ceilings(Pool& pool, size_t bytes, bool sustained) {
  auto [memory, float32, int8, int4, int16] = measure_ceilings(pool, bytes, sustained);
  return nb::make_tuple(memory, float32, int8, int4, int16);
}

std::shared_ptr<Pool> make_pool(const std::vector<int>& node_threads) {
  require(!node_threads.empty() && std::ranges::min(node_threads) > 0, "a pool needs a thread");
  return std::make_shared<Pool>(node_threads);
}

std::vector<int> victims(const Pool& pool, int thread) {
  require(thread >= 0 && thread < pool.threads(), "there is no such thread");
  std::vector<int> order;
  for (int turn = 0; turn < pool.threads(); turn++) order.push_back(pool.victim(thread, turn));
  return order;
}

void bind(nb::module_& module) {
  module.def("instruction_sets", instruction_sets, "The builds that this processor can run, best first.");
  module.def("sample", sample);
  module.def("ceilings", ceilings);
  module.def("nodes_of_pages", nodes_of_pages);

  nb::enum_<Format> formats(module, "Format");
#define X(name, ...) formats.value(#name, Format::name);
  TOKENMILL_FORMATS(X)
#undef X
  nb::enum_<Reading>(module, "Reading")
      .value("ahead", Reading::ahead)
      .value("streams", Reading::streams)
      .value("near", Reading::near);
  nb::class_<ReadingTrial>(module, "ReadingTrial")
      .def(nb::init<>())
      .def("next", &ReadingTrial::next)
      .def("record", &ReadingTrial::record);
  nb::class_<Pool>(module, "Pool")
      .def(nb::new_([](int threads) { return make_pool({threads}); }))
      .def(nb::new_(&make_pool))
      .def("pin", pin)
      .def("victims", victims);
  nb::class_<Basis>(module, "Basis").def(nb::init<std::vector<float>, bool, bool>());
  nb::class_<Activation>(module, "Activation").def(nb::init<float, float, float, float>());
  nb::class_<UngatedActivation>(module, "UngatedActivation").def(nb::init<float, float, float>());
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", make_matrix)
      .def("attach", attach, nb::arg(), nb::arg().none())
      .def("pack", pack)
      .def("readers", readers_of)
      .def("set_codebook", &Matrix::set_codebook)
      .def("set_up_matrix", &Matrix::set_up_matrix)
      .def_rw("name", &Matrix::name)
      .def_rw("activation", &Matrix::activation)
      .def_rw("ungated_activation", &Matrix::ungated_activation)
      .def_rw("extension_min_tokens", &Matrix::extension_min_tokens)
      .def_prop_ro("column_scales",
                   [](const Matrix& matrix) { return matrix.basis ? matrix.basis->scales : std::vector<float>(); })
      .def_prop_ro("input_levels", [](const Matrix& matrix) { return matrix.basis ? matrix.basis->input_levels() : 0; })
      .def_prop_ro("quantized", &Matrix::quantized)
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("columns", &Matrix::columns)
      .def_ro("bytes", &Matrix::bytes);
#ifdef TOKENMILL_EXTENSION
  module.def("processor_has_extension", processor_has_extension);
  module.def("request_extension", request_extension);
  nb::class_<ExtensionTrial>(module, "ExtensionTrial")
      .def(nb::new_([](Format format) { return std::make_shared<ExtensionTrial>(format); }))
      .def("run", &ExtensionTrial::run)
      .def("outputs", &ExtensionTrial::outputs);
#endif
  nb::class_<Norm>(module, "Norm").def(nb::init<std::vector<float>, float, std::vector<float>>());
  nb::class_<Buffer>(module, "Buffer").def(nb::init<int, int, bool>()).def("input_of", input_of);
  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<int, size_t, size_t, bool>())
      .def("read", copy_block<true>)
      .def("write", copy_block<false>)
      .def_ro("block_bytes", &KvCache::block_bytes)
      .def_ro("bytes", &KvCache::bytes);
  nb::class_<AttentionLayer>(module, "AttentionLayer")
      .def(nb::init<int, size_t, int, int, int, int, float, std::optional<Norm>, std::optional<Norm>,
                    std::optional<Norm>, std::vector<float>, bool, bool, bool, bool, bool>(),
           nb::arg("table"), nb::arg("offset"), nb::arg("query_heads"), nb::arg("kv_heads"), nb::arg("head_size"),
           nb::arg("window"), nb::arg("scale"), nb::arg("query_norm").none(), nb::arg("key_norm").none(),
           nb::arg("value_norm").none(), nb::arg("sinks"), nb::arg("causal"), nb::arg("bidirectional_images"),
           nb::arg("stores_kv"), nb::arg("k_equals_v"), nb::arg("logit_rows_only"));
  nb::class_<Update>(module, "Update")
      .def(nb::init<std::optional<Norm>, float, float>(), nb::arg("norm").none(), nb::arg("scale"),
           nb::arg("sum_scale"));
  nb::class_<Rope>(module, "Rope")
      .def(nb::init<std::vector<float>, float, std::vector<int>>(), nb::arg("frequencies"), nb::arg("scale"),
           nb::arg("axes"));
  nb::class_<Router>(module, "Router")
      .def(nb::init<int, bool, std::vector<float>>(), nb::arg("active"), nb::arg("normalized"),
           nb::arg("expert_scales"));
  nb::class_<Ring>(module, "Ring").def(nb::init<size_t, int>(), nb::arg("offset"), nb::arg("rows"));
  nb::class_<ConvLayer>(module, "ConvLayer")
      .def(nb::init<std::vector<std::vector<float>>, std::vector<float>, Ring, Ring>(), nb::arg("taps"),
           nb::arg("bias"), nb::arg("own"), nb::arg("snapshot"));
  nb::class_<DeltaRuleLayer>(module, "DeltaRuleLayer")
      .def(nb::init<int, int, int, std::vector<int>, ConvLayer, std::vector<float>, std::vector<float>, Norm, size_t,
                    size_t, Ring, int>(),
           nb::arg("key_heads"), nb::arg("key_size"), nb::arg("value_size"), nb::arg("key_head_of"), nb::arg("conv"),
           nb::arg("decay_rates"), nb::arg("decay_biases"), nb::arg("norm"), nb::arg("own_offset"),
           nb::arg("snapshot_offset"), nb::arg("gates"), nb::arg("gate_row_floats"));
  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Pool>, std::shared_ptr<KvCache>, int, int, int>())
      .def("embed", &Program::embed)
      .def("lookup", &Program::lookup)
      .def("looked_up", &Program::looked_up)
      .def("image_features", &Program::image_features)
      .def("zeros", &Program::zeros)
      .def("rope_angles", &Program::rope_angles)
      .def("slice", &Program::slice)
      .def("concat", &Program::concat)
      .def("add", &Program::add)
      .def("multiply", &Program::multiply)
      .def("scale", &Program::scale)
      .def("softcap", &Program::softcap)
      .def("sigmoid_gate", &Program::sigmoid_gate)
      .def("norm", &Program::norm)
      .def("activate", &Program::activate)
      .def("add_norm", &Program::add_norm, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("post_norm", &Program::post_norm)
      .def("linear", &Program::linear)
      .def("experts", &Program::experts)
      .def("rope_and_store", &Program::rope_and_store)
      .def("attend", &Program::attend)
      .def("causal_conv", &Program::causal_conv)
      .def("delta_rule", &Program::delta_rule)
      .def("select_logit_rows", &Program::select_logit_rows)
      .def("receive", &Program::receive)
      .def("send", &Program::send)
      .def("sample", &Program::sample)
      .def("run", run, nb::arg(), nb::arg("passed").noconvert().none() = nb::none(), nb::arg("looked_up") = nb::tuple())
      .def("start_timing", start_timing)
      .def("timings", timings)
      .def_prop_ro("cpu_seconds", &Program::cpu_seconds)
      .def_prop_ro("reading", &Program::reading)
      .def("copy_logits", copy_logits);
  bind_calibration(module);
}

}  // namespace
}  // namespace TOKENMILL

// The indirection lets the module's name expand before nanobind pastes it into symbols.
#define DEFINE_MODULE(name) NB_MODULE(name, module)
DEFINE_MODULE(TOKENMILL_MODULE) { TOKENMILL::bind(module); }
