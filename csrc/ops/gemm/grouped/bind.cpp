// The grouped operators for Python: their fast paths, and the questions that `tuning` and `nn` ask.

#include "ops/binding/fast_path.h"
#include "ops/gemm/grouped/autocast.h"
#include "ops/gemm/grouped/cuda.h"

namespace torch_ops::ops::grouped {
namespace {

template <class Call>
PlanNames plan_names(const Call& call) {
  return linear::ask(
      call, [](const auto& cast) { return cuda_plan_names(cast); },
      [](const Call&) {
        return PlanNames(std::is_same_v<Call, ExpertsCall> ? 2 : 1,
                         {std::string(linear::kCpuPlan)});
      });
}

template <class Call>
linear::LinearExplanation explain(const Call& call) {
  return linear::ask(
      call, [](const auto& cast) { return explain_cuda(cast); },
      [](const Call&) {
        return linear::LinearExplanation{std::string(linear::kCpuPlan),
                                         "the tensors are on the CPU"};
      });
}

}  // namespace

TORCH_OPS_BINDINGS(module) {
  bind_fast_path<GroupedCall>(module);
  bind_fast_path<ExpertsCall>(module);

  linear::bind_question<GroupedCall, plan_names<GroupedCall>>(module, "grouped_plan_names");
  linear::bind_question<GroupedCall, explain<GroupedCall>>(module, "explain_grouped");
  linear::bind_question<ExpertsCall, plan_names<ExpertsCall>>(module, "experts_plan_names");
  linear::bind_question<ExpertsCall, explain<ExpertsCall>>(module, "explain_experts");
}

}  // namespace torch_ops::ops::grouped
