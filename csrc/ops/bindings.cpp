// torch_ops._ops: loading it registers the operators. It also holds what takes tensors.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/linear.h"
#include "ops/linear_autocast.h"
#include "ops/linear_cuda.h"

namespace torch_ops::ops {
namespace {

namespace py = pybind11;

// Each read() takes None or the plain type, and declines anything else.
bool read(py::handle object, std::optional<Tensor>& value) {
  if (!THPVariable_CheckExact(object.ptr())) return object.is_none();
  value = THPVariable_Unpack(object.ptr());
  return true;
}

bool read(py::handle object, std::optional<std::string_view>& value) {
  if (!PyUnicode_CheckExact(object.ptr())) return object.is_none();
  value = object.cast<std::string_view>();
  return true;
}

bool read(py::handle object, std::optional<at::ScalarType>& value) {
  if (!THPDtype_Check(object.ptr())) return object.is_none();
  value = reinterpret_cast<THPDtype*>(object.ptr())->scalar_type;
  return true;
}

// The dispatcher without torch.ops' boxing, which costs as much as the launch. Returns None where
// __torch_function__ may have a say or an argument has the wrong type: those are torch.ops' cases.
py::object try_linear(py::handle x, py::handle weight, py::handle bias, py::handle activation,
                      py::handle residual, py::handle out_dtype, py::handle batch_invariant,
                      py::handle plan, py::handle out) {
  std::optional<Tensor> bias_value;
  std::optional<Tensor> residual_value;
  std::optional<Tensor> out_value;
  std::optional<std::string_view> activation_value;
  std::optional<std::string_view> plan_value;
  std::optional<at::ScalarType> out_dtype_value;
  if (at::impl::torch_function_mode_enabled() || !THPVariable_CheckExact(x.ptr()) ||
      !THPVariable_CheckExact(weight.ptr()) || !PyBool_Check(batch_invariant.ptr()) ||
      !read(bias, bias_value) || !read(residual, residual_value) || !read(out, out_value) ||
      !read(activation, activation_value) || !read(plan, plan_value) ||
      !read(out_dtype, out_dtype_value)) {
    return py::none();
  }
  const LinearCall call{THPVariable_Unpack(x.ptr()),
                        THPVariable_Unpack(weight.ptr()),
                        bias_value,
                        activation_value,
                        residual_value,
                        out_dtype_value,
                        batch_invariant.ptr() == Py_True,
                        plan_value};
  Tensor result;
  {
    const py::gil_scoped_release unlocked;
    if (out_value) {
      call.dispatch_out(*out_value);
    } else {
      result = call.dispatch();
    }
  }
  return out_value ? py::reinterpret_borrow<py::object>(out) : py::cast(std::move(result));
}

#ifdef TORCH_OPS_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

// Asks a question about the call that would reach the device's implementation.
template <class OnCuda, class Answer>
Answer ask(const LinearCall& call, [[maybe_unused]] OnCuda on_cuda, Answer on_cpu) {
  TORCH_CHECK(call.x.is_cpu() || (kWithCuda && call.x.is_cuda()),
              "linear: this build has no plans for x's device ", call.x.device());
  const AutocastCall cast(call, call.x.device().type());
  cast.get().check();
  if constexpr (kWithCuda) {
    if (call.x.is_cuda()) return on_cuda(cast.get());
  }
  call.check_cpu_plan();
  return on_cpu;
}

std::vector<std::string> plan_names(const LinearCall& call) {
  return ask(
      call, [](const auto& cast) { return cuda_plan_names(cast); },
      std::vector{std::string(kCpuPlan)});
}

LinearExplanation explain(const LinearCall& call) {
  return ask(
      call, [](const auto& cast) { return explain_cuda(cast); },
      LinearExplanation{std::string(kCpuPlan), "the tensors are on the CPU"});
}

}  // namespace

PYBIND11_MODULE(_ops, module) {
  module.def("try_linear", torch::wrap_pybind_function(try_linear));
  module.def("plan_names", torch::wrap_pybind_function(with_linear_signature<plan_names>));
  module.def("explain", torch::wrap_pybind_function(with_linear_signature<explain>));
  py::class_<LinearExplanation>(module, "LinearExplanation")
      .def_readonly("plan", &LinearExplanation::plan)
      .def_readonly("reason", &LinearExplanation::reason)
      .def_readonly("workspace_bytes", &LinearExplanation::workspace_bytes);
}

}  // namespace torch_ops::ops
