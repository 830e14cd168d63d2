// The packed operators for Python: their fast paths, and the questions that `tuning` asks.

#include "ops/binding/fast_path.h"
#include "ops/gemm/packed/autocast.h"
#include "ops/gemm/packed/cuda.h"
#include "ops/gemm/packed/slices.h"

namespace torch_ops::ops::linear {
namespace {

template <class Call>
LinearExplanation explain_packed_cpu(const Call& call) {
  if constexpr (Siblings<Call>) {
    TORCH_CHECK(!call.weights.empty(), Call::kName, ": there is no layer to plan for");
    return explain_packed_cpu(call.layer(0));
  } else {
    return explain_slices(call, "the tensors are on the CPU");
  }
}

template <class Call>
std::vector<std::string> packed_plan_names(const Call& call) {
  return ask(
      call, [](const auto& cast) { return packed_cuda_plan_names(cast); },
      [](const Call&) { return std::vector{std::string(kUnpackPlan)}; });
}

template <class Call>
LinearExplanation explain_packed(const Call& call) {
  return ask(
      call, [](const auto& cast) { return explain_packed_cuda(cast); }, explain_packed_cpu<Call>);
}

template <class Call>
void bind_packed_questions(py::module_& module, const char* plan_names_name,
                           const char* explain_name) {
  bind_question<Call, packed_plan_names<Call>>(module, plan_names_name);
  bind_question<Call, explain_packed<Call>>(module, explain_name);
}

}  // namespace

TORCH_OPS_BINDINGS(module) {
  bind_fast_path_with_out<PackedCall>(module);
  bind_fast_path<PackedGatedCall>(module);
  bind_fast_path<PackedMultiCall>(module);
  bind_fast_path<UnpackCall>(module);

  bind_packed_questions<PackedCall>(module, "packed_plan_names", "explain_packed");
  bind_packed_questions<PackedGatedCall>(module, "packed_gated_plan_names", "explain_packed_gated");
  bind_packed_questions<PackedMultiCall>(module, "packed_multi_plan_names", "explain_packed_multi");
}

}  // namespace torch_ops::ops::linear
