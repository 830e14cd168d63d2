// torch_ops._ops: loading it registers the operators. It also holds what takes tensors.
#include "ops/blas1.h"
#include "ops/fast_path.h"
#include "ops/gemm.h"
#include "ops/linear.h"
#include "ops/linear_autocast.h"
#include "ops/linear_cuda.h"
#include "ops/linear_route.h"
#include "ops/sparse.h"
#include "ops/storage_check.h"
#ifdef TORCH_OPS_WITH_CUDA
#include "ops/bindings.h"
#include "ops/sparse_cuda.h"
#endif

namespace torch_ops::ops {
namespace {

#ifdef TORCH_OPS_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

// Python has no c10::List.
template <auto kFunction>
auto with_multi_vectors(const Tensor& x, const std::vector<Tensor>& weights,
                        const std::vector<std::optional<Tensor>>& biases, bool batch_invariant,
                        std::optional<std::string_view> plan) {
  return kFunction({x, weights, biases, batch_invariant, plan});
}

template <class Call>
auto dispatch(const Call& call) {
  return call.dispatch();
}

template <class Call>
Tensor dispatch_out(const Call& call, const Tensor& out) {
  call.dispatch_out(out);
  return out;
}

Tensor dispatch_in_place(const AxpyCall& call) {
  call.dispatch_in_place();
  return call.target();
}

// Asks a question about the call that would reach the device's implementation.
template <class Call, class OnCuda, class Answer>
Answer ask(const Call& call, [[maybe_unused]] OnCuda on_cuda, Answer on_cpu) {
  TORCH_CHECK(call.x.is_cpu() || (kWithCuda && call.x.is_cuda()), Call::kName,
              ": this build has no plans for x's device ", call.x.device());
  const auto answer = [&](const auto& cast) -> Answer {
    cast.check();
    if constexpr (kWithCuda) {
      if (cast.x.is_cuda()) return on_cuda(cast);
    }
    return on_cpu;
  };
  const c10::DeviceType device = call.x.device().type();
  return at::autocast::is_autocast_enabled(device) ? with_autocast(call, device, answer)
                                                   : answer(call);
}

template <class Call>
std::vector<std::string> plan_names(const Call& call) {
  return ask(
      call, [](const auto& cast) { return cuda_plan_names(cast); },
      std::vector{std::string(kCpuPlan)});
}

template <class Call>
LinearExplanation explain(const Call& call) {
  return ask(
      call, [](const auto& cast) { return explain_cuda(cast); },
      LinearExplanation{std::string(kCpuPlan), "the tensors are on the CPU"});
}

}  // namespace

PYBIND11_MODULE(_ops, module) {
  define_fast_path(module, "try_linear", &with_linear_signature<dispatch<LinearCall>>);
  define_fast_path(module, "try_linear_out", &with_linear_out_signature<dispatch_out<LinearCall>>);
  define_fast_path(module, "try_gated_linear", &with_gated_signature<dispatch<GatedCall>>);
  define_fast_path(module, "try_linear_multi", &with_multi_vectors<dispatch<MultiCall>>);
  define_fast_path(module, "try_gemm", &with_gemm_signature<dispatch<GemmCall>>);
  define_fast_path(module, "try_gemm_out", &with_gemm_out_signature<dispatch_out<GemmCall>>);
  define_fast_path(module, "try_scale", &with_scale_signature<dispatch<AxpyCall>, NumberOrTensor>);
  define_fast_path(module, "try_scale_", &with_scale_signature<dispatch_in_place, NumberOrTensor>);
  define_fast_path(module, "try_saxpy", &with_saxpy_signature<dispatch<AxpyCall>, NumberOrTensor>);
  define_fast_path(module, "try_saxpy_", &with_saxpy_signature<dispatch_in_place, NumberOrTensor>);
  define_fast_path(module, "try_dot", &with_dot_signature<dispatch<DotCall>>);
  define_fast_path(module, "try_spmv", &WithSparseSignature<dispatch<SparseCall>, true>::call);
  define_fast_path(module, "try_spmm", &WithSparseSignature<dispatch<SparseCall>, false>::call);
  define_fast_path(module, "try_spmv_out",
                   &WithSparseSignature<dispatch_out<SparseCall>, true, Tensor>::call);
  define_fast_path(module, "try_spmm_out",
                   &WithSparseSignature<dispatch_out<SparseCall>, false, Tensor>::call);

  module.def("check_storage", torch::wrap_pybind_function(
                                  [](const char* op, const char* name, const Tensor& tensor) {
                                    check_storage(op, name, tensor);
                                  }));
  module.def("analyse_csr", torch::wrap_pybind_function_no_gil(analyse_csr));
  module.def("decode_pattern", torch::wrap_pybind_function_no_gil(decode_pattern));
#ifdef TORCH_OPS_WITH_CUDA
  bind_kernel(module);
  bind_copies(module);
  bind_foreign_memory(module);
  module.def("release_cusparse", torch::wrap_pybind_function_no_gil(release_cusparse));
#endif

  const auto define = [&](const char* name, auto* function) {
    module.def(name, torch::wrap_pybind_function(function));
  };
  define("plan_names", &with_linear_signature<plan_names<LinearCall>>);
  define("gated_plan_names", &with_gated_signature<plan_names<GatedCall>>);
  define("multi_plan_names", &with_multi_vectors<plan_names<MultiCall>>);
  define("explain", &with_linear_signature<explain<LinearCall>>);
  define("explain_gated", &with_gated_signature<explain<GatedCall>>);
  define("explain_multi", &with_multi_vectors<explain<MultiCall>>);
  py::class_<LinearExplanation>(module, "LinearExplanation")
      .def_readonly("plan", &LinearExplanation::plan)
      .def_readonly("reason", &LinearExplanation::reason)
      .def_readonly("workspace_bytes", &LinearExplanation::workspace_bytes);
  define("linear_route", &linear_route);
  py::enum_<Backend>(module, "Backend")
      .value("NONE", Backend::kNone)
      .value("META", Backend::kMeta)
      .value("CPU", Backend::kCpu)
      .value("CUBLASLT", Backend::kCublasLt)
      .value("HOPPER", Backend::kHopper);
  py::class_<LinearRoute>(module, "LinearRoute")
      .def_readonly("backend", &LinearRoute::backend)
      .def_readonly("reason", &LinearRoute::reason);
}

}  // namespace torch_ops::ops
