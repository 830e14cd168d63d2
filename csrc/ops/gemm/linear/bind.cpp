// The linear operators for Python: their fast paths, and the questions that `tuning` and `nn` ask.

#include "ops/binding/fast_path.h"
#include "ops/gemm/linear/autocast.h"
#include "ops/gemm/linear/cuda.h"
#include "ops/gemm/linear/route.h"

namespace torch_ops::ops::linear {
namespace {

#ifdef TORCH_OPS_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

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

template <class Call>
void bind_questions(py::module_& module, const char* plan_names_name, const char* explain_name) {
  using Signature = SignatureOf<Call>;
  module.def(plan_names_name,
             torch::wrap_pybind_function(&Signature::template from_python<plan_names<Call>>));
  module.def(explain_name,
             torch::wrap_pybind_function(&Signature::template from_python<explain<Call>>));
}

}  // namespace

TORCH_OPS_BINDINGS(module) {
  bind_fast_path_with_out<LinearCall>(module);
  bind_fast_path<GatedCall>(module);
  bind_fast_path<MultiCall>(module);

  bind_questions<LinearCall>(module, "plan_names", "explain");
  bind_questions<GatedCall>(module, "gated_plan_names", "explain_gated");
  bind_questions<MultiCall>(module, "multi_plan_names", "explain_multi");
  py::class_<LinearExplanation>(module, "LinearExplanation")
      .def_readonly("plan", &LinearExplanation::plan)
      .def_readonly("reason", &LinearExplanation::reason)
      .def_readonly("workspace_bytes", &LinearExplanation::workspace_bytes);

  module.def("linear_route", torch::wrap_pybind_function(linear_route));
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

}  // namespace torch_ops::ops::linear
