// The Python face of calibration.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "calibration.h"

namespace nb = nanobind;

namespace TOKENMILL {
namespace {

template <class Element, size_t Dimensions>
using Array = nb::ndarray<Element, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

void read_rows(const Buffer& x, Array<float, 2> to) {
  require(int(to.shape(0)) <= x.rows && int(to.shape(1)) == x.groups * kGroup && (!x.quantized || x.basis),
          "the array does not fit the buffer");
  for (size_t row = 0; row < to.shape(0); row++) read_groups(x, int(row), 0, x.groups, to.data() + row * to.shape(1));
}

void measure(Pool& pool, const Buffer& x, int first_row, int rows, float cap, int iterations,
             Array<float, 1> mean_squares, Array<float, 2> factors) {
  size_t columns = x.groups * kGroup;
  require(mean_squares.size() == columns && factors.shape(0) == columns, "the arrays are not as wide as the buffer");
  nb::gil_scoped_release unlocked;
  measure_inputs(pool, x, first_row, rows, cap, int(factors.shape(1)), iterations, mean_squares.data(), factors.data());
}

std::shared_ptr<ErrorFeedback> make_feedback(std::shared_ptr<Basis> basis, Array<const float, 1> diagonal,
                                             Array<const float, 2> factors, int candidates, float lowest_level,
                                             float highest_level) {
  size_t columns = basis->scales.size();
  require(columns % kGroup == 0 && diagonal.size() == columns && factors.shape(0) == columns,
          "the arrays are not as wide as the basis");
  return std::make_shared<ErrorFeedback>(basis, diagonal.data(), factors.data(), int(factors.shape(1)), candidates,
                                         lowest_level, highest_level);
}

void pack(const ErrorFeedback& feedback, Matrix& matrix, Pool& pool, int copy, int first_band,
          const std::vector<std::tuple<Format, Array<const uint8_t, 2>>>& parts) {
  std::vector<Source> sources;
  for (auto& [format, bytes] : parts) {
    int width = format == Format::float32 ? 4 : 2;
    sources.push_back({bytes.data(), format, int(bytes.shape(0)), int(bytes.shape(1)) / width, {}});
  }
  nb::gil_scoped_release unlocked;
  pack_calibrated(matrix, pool, copy, first_band, sources, feedback);
}

}  // namespace

void bind_calibration(nb::module_& module) {
  module.def("read_rows", read_rows, nb::arg(), nb::arg().noconvert());
  module.def("measure_inputs", measure, nb::arg(), nb::arg(), nb::arg("first_row"), nb::arg("rows"), nb::arg("cap"),
             nb::arg("iterations"), nb::arg("mean_squares").noconvert(), nb::arg("factors").noconvert());
  nb::class_<ErrorFeedback>(module, "ErrorFeedback").def(nb::new_(&make_feedback)).def("pack", pack);
}

}  // namespace TOKENMILL
