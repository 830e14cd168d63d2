// The linear operators for Python: their fast paths, and the questions that `tuning` and `nn` ask.

#include "ops/binding/fast_path.h"
#include "ops/gemm/linear/cuda.h"
#include "ops/gemm/linear/questions.h"
#include "ops/gemm/linear/route.h"
#include "ops/gemm/linear/training.h"

namespace torch_ops::ops::linear {
namespace {

template <class Call>
std::vector<std::string> plan_names(const Call& call) {
  return ask(
      call, [](const auto& cast) { return cuda_plan_names(cast); },
      [](const Call&) { return std::vector{std::string(kCpuPlan)}; });
}

template <class Call>
LinearExplanation explain(const Call& call) {
  return ask(
      call, [](const auto& cast) { return explain_cuda(cast); },
      [](const Call&) {
        return LinearExplanation{std::string(kCpuPlan), "the tensors are on the CPU"};
      });
}

template <class Call>
void bind_questions(py::module_& module, const char* plan_names_name, const char* explain_name) {
  bind_question<Call, plan_names<Call>>(module, plan_names_name);
  bind_question<Call, explain<Call>>(module, explain_name);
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
  module.def("keeps_slopes", torch::wrap_pybind_function(keeps_slopes));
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
