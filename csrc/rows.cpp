#include "rows.h"

#include <cmath>

namespace TOKENMILL {

Norm::Norm(std::vector<float> values, float epsilon, std::vector<float> shifts)
    : width(int(values.size())), weight(std::move(values)), bias(std::move(shifts)), epsilon(epsilon) {
  // Padding would count towards the variance.
  require(bias.empty() || (bias.size() == weight.size() && width % 16 == 0), "a LayerNorm's width is unsupported");
  weight.resize(round_up(width, kGroup));
}

void Norm::apply(const float* from, float* to) const {
  if (!bias.empty()) {
    F32 sum{};
    for (int i = 0; i < width; i += kLanes) sum += load(from + i);
    float mean = reduce_sum(sum) / width;
    for (int i = 0; i < width; i += kLanes) store(to + i, load(from + i) - mean);
    from = to;
  }
  F32 squares{};
  for (int i = 0; i < width; i += kLanes) squares = fma(load(from + i), load(from + i), squares);
  float scale = 1 / std::sqrt(reduce_sum(squares) / width + epsilon);
  for (int i = 0; i < width; i += kLanes) store(to + i, load(from + i) * scale * load(&weight[i]));
  for (size_t i = 0; i < bias.size(); i += kLanes) store(to + i, load(to + i) + load(&bias[i]));
}

void slice(Pool& pool, const Buffer& x, int first, Buffer& out) {
  map_rows(pool, x.rows, out, [&](int row, float* to) { std::copy_n(x.row(row) + first, out.width, to); });
}

void add(Pool& pool, const Buffer& a, const Buffer& b, Buffer& out) {
  map_rows(pool, a.rows, out, [&](int row, float* to) {
    for (int i = 0; i < out.width; i += kLanes) store(to + i, load(a.row(row) + i) + load(b.row(row) + i));
  });
}

void multiply(Pool& pool, const Buffer& a, const Buffer& b, Buffer& out) {
  map_rows(pool, a.rows, out, [&](int row, float* to) {
    for (int i = 0; i < out.width; i += kLanes) store(to + i, load(a.row(row) + i) * load(b.row(row) + i));
  });
}

void scale(Pool& pool, const Buffer& x, float factor, Buffer& out) {
  map_rows(pool, x.rows, out, [&](int row, float* to) {
    for (int i = 0; i < out.width; i += kLanes) store(to + i, load(x.row(row) + i) * factor);
  });
}

void softcap(Pool& pool, Buffer& x, float cap) {
  // One row of a large vocabulary is work for many threads.
  constexpr int kItemColumns = 8192;
  int row_items = ceil_div(x.width, kItemColumns);
  pool.for_each(x.rows * row_items, [&](int item, int) {
    float *values = x.row(item / row_items), inverse = 2 / cap, height = cap;
    int first = item % row_items * kItemColumns;
    for (int i = first, end = std::min(x.width, first + kItemColumns); i < end; i += kLanes) {
      F32 value = load(values + i), tanh = 2.f * sigmoid(value * inverse) - 1.f;
      // The zero is NaN for an infinity, which must be reported rather than capped.
      store(values + i, fma(tanh, splat(height), value * 0.f));
    }
  });
}

void sigmoid_gate(Pool& pool, const Buffer& x, const Buffer& gate, Buffer& out) {
  map_rows(pool, x.rows, out, [&](int row, float* to) {
    const float *from = x.row(row), *gates = gate.row(row);
    F32 first = sigmoid(splat(gates[0]));
    for (int i = 0, width = x.width, gate_width = gate.width; i < width; i += kLanes)
      store(to + i, load(from + i) * (gate_width == 1 ? first : sigmoid(load(gates + i))));
  });
}

void norm_rows(Pool& pool, const Buffer& x, const Norm& norm, Buffer& out) {
  map_rows(pool, x.rows, out, [&](int row, float* to) {
    for (int first = 0; first < out.width; first += norm.width) norm.apply(x.row(row) + first, to + first);
  });
}

void activate(Pool& pool, const Buffer& x, UngatedActivation activation, Buffer& out) {
  map_rows(pool, x.rows, out, [&](int row, float* to) {
    for (int i = 0; i < out.width; i += kLanes) store(to + i, activation(load(x.row(row) + i)));
  });
}

void lookup(Pool& pool, const Step& step, const Matrix& table, Buffer& out) {
  out.rows = int(step.rows.size());
  for_each_row(pool, out.rows, [&](int row, int) { table.unpack_row(step.rows[row].token, out.row(row)); });
}

void copy_given(const Step& step, int first, Buffer& out) {
  for (const Given& given : step.given) {
    size_t width = given.width ? given.width : out.width;
    for (size_t row = 0; row < given.values.size() / width; row++)
      std::copy_n(&given.values[row * width + first], out.width, out.row(given.first_row + row));
  }
}

void zeros(const Step& step, Buffer& out) {
  out.rows = int(step.rows.size());
  std::memset(out.row(0), 0, out.rows * out.row_bytes);
}

void add_norm(Pool& pool, Buffer& x, const Update& update, Buffer& residual, const std::optional<Norm>& norm,
              Buffer& out) {
  out.rows = x.rows;
  for_each_row(pool, x.rows, [&](int row, int) {
    float *added = x.row(row), *sum = residual.row(row);
    if (update.norm) update.norm->apply(added, added);
    F32 scale = splat(update.scale), sum_scale = splat(update.sum_scale);
    for (int i = 0; i < x.width; i += kLanes) store(sum + i, fma(load(added + i), scale, load(sum + i)) * sum_scale);
    if (norm) norm->apply(sum, added);
    out.put(row, 0, out.groups, norm ? added : sum);
  });
}

void post_norm(Pool& pool, const Buffer& x, Buffer& residual, const Norm& norm, Buffer& out) {
  out.rows = x.rows;
  for_each_row(pool, x.rows, [&](int row, int) {
    float* sum = residual.row(row);
    for (int i = 0; i < x.width; i += kLanes) store(sum + i, load(x.row(row) + i) + load(sum + i));
    norm.apply(sum, sum);
    out.put(row, 0, out.groups, sum);
  });
}

void rope_angles(Pool& pool, const Step& step, const Rope& rope, Buffer& out) {
  out.rows = int(step.rows.size());
  for_each_row(pool, out.rows, [&](int row, int) {
    const Row& own = step.rows[row];
    for (size_t i = 0, count = rope.frequencies.size(); i < count; i++) {
      int position = rope.axes.empty() ? own.position : own.rope_position[rope.axes[i]];
      float angle = float(position) * rope.frequencies[i];
      out.row(row)[i] = std::cos(angle) * rope.scale;
      out.row(row)[count + i] = std::sin(angle) * rope.scale;
    }
  });
}

void select_logit_rows(const Step& step, const Buffer& x, Buffer& out) {
  out.rows = int(step.logit_rows.size());
  for (int row = 0; row < out.rows; row++) std::memcpy(out.row(row), x.row(step.logit_rows[row]), x.row_bytes);
}

}  // namespace TOKENMILL
