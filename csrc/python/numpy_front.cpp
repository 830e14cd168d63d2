// What torch_ops.numpy wraps: the level-1 operators on host arrays, through a GPU if there is one.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>

#include "python/bindings.h"
#include "torch_ops/core/blas1/host_vectors.h"
#include "torch_ops/core/error.h"
#ifdef TORCH_OPS_WITH_CUDA
#include "torch_ops/blas1.h"
#include "torch_ops/runtime/context.h"
#endif

namespace torch_ops {
namespace {

namespace py = pybind11;

#ifdef TORCH_OPS_WITH_CUDA
using runtime::device_name;
using runtime::has_usable_device;
#else
bool has_usable_device() { return false; }
std::string device_name() { return {}; }
constexpr auto axpy_through_gpu = axpy_on_cpu;
constexpr auto dot_through_gpu = dot_on_cpu;
#endif

HostVectors borrow(const py::array& x, const std::optional<py::array>& y) {
  const bool is_double = x.dtype().equal(py::dtype::of<double>());
  const auto vector = [&](const py::array& array) {
    require(array.ndim() == 1 && array.size() == x.size() &&
                array.dtype().equal(is_double ? py::dtype::of<double>() : py::dtype::of<float>()),
            "expected vectors of one length, all float32 or all float64");
    return HostVector{static_cast<const std::byte*>(array.data()), array.strides(0)};
  };
  return {is_double ? DType::kFloat64 : DType::kFloat32, x.size(), vector(x),
          y ? vector(*y) : HostVector{}};
}

py::array axpy(double a, const py::array& x, const std::optional<py::array>& y) {
  const HostVectors vectors = borrow(x, y);
  py::array result(x.dtype(), py::array::ShapeContainer{vectors.count});
  void* out = result.mutable_data();
  const py::gil_scoped_release unlocked;
  (has_usable_device() ? axpy_through_gpu : axpy_on_cpu)(vectors, a, out);
  return result;
}

double dot(const py::array& x, const py::array& y) {
  const HostVectors vectors = borrow(x, y);
  const py::gil_scoped_release unlocked;
  return (has_usable_device() ? dot_through_gpu : dot_on_cpu)(vectors);
}

}  // namespace

void bind_numpy_front(py::module_& module) {
  module.def("axpy_of_arrays", axpy);
  module.def("dot_of_arrays", dot);
  module.def("has_usable_device", has_usable_device);
  module.def("device_name", device_name);
}

}  // namespace torch_ops
