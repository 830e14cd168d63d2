#include "torch_ops/core/gemm/tuned_plans.h"

#include <algorithm>

namespace torch_ops {
namespace {

// Tuning times the plain product of contiguous matrices. It says nothing of other layouts, or of
// cuBLASLt with an epilogue that may take it a second kernel.
bool resembles_measurement(const LinearProblem& problem, const Plan& plan) {
  const LinearProblem measured =
      LinearProblem::contiguous(problem.m, problem.n, problem.k, problem.dtype);
  const auto alike = [](const MatrixLayout& a, const MatrixLayout& b) {
    return !a.transposed && a.has_aligned_rows() == b.has_aligned_rows();
  };
  const bool forgoes_tf32 = problem.dtype == DType::kFloat32 && problem.allow_tf32 &&
                            std::holds_alternative<Sm90Plan>(plan);
  return !problem.quantize_x && !forgoes_tf32 && alike(problem.x, measured.x) &&
         (problem.weight_format.is_packed() || alike(problem.weight, measured.weight)) &&
         alike(problem.out, measured.out) &&
         (std::holds_alternative<Sm90Plan>(plan) ||
          (problem.activation == Activation::kNone && problem.out_dtype == problem.dtype));
}

}  // namespace

const Plan* TunedPlans::find(const LinearGroup& group, const DeviceDescription& device) const {
  const LinearProblem& problem = group.first();
  if (group.is_for_training()) return nullptr;
  const auto found = std::ranges::find_if(plans_, [&](const TunedPlan& tuned) {
    return tuned.n == problem.n && tuned.k == problem.k && tuned.dtype == problem.dtype &&
           tuned.weight_format == problem.weight_format && tuned.m_min <= problem.m &&
           problem.m <= tuned.m_max && tuned.sm_count == device.sm_count &&
           tuned.gpu == device.name && tuned.is_gated == group.is_gated() &&
           std::ranges::equal(tuned.siblings, group.outputs().subspan(1), {}, {},
                              &LinearProblem::n);
  });
  if (found == plans_.end()) return nullptr;
  const auto resembles = [&](LinearProblem layer) {
    if (group.is_gated()) layer.activation = Activation::kNone;  // Its measurement has one too.
    return resembles_measurement(layer, found->plan);
  };
  return std::ranges::all_of(group.layers(), resembles) ? &found->plan : nullptr;
}

bool TunedPlans::is_only_for_others(const DeviceDescription& device) const {
  return !plans_.empty() && std::ranges::find(plans_, device.name, &TunedPlan::gpu) == plans_.end();
}

}  // namespace torch_ops
