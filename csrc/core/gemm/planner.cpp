#include "torch_ops/core/gemm/planner.h"

#include <algorithm>
#include <cmath>

#include "torch_ops/core/error.h"
#include "torch_ops/core/gemm/cublaslt_float8.h"
#include "torch_ops/core/gemm/sm90/float32_plans.h"
#include "torch_ops/core/gemm/sm90/grouped_plans.h"
#include "torch_ops/core/gemm/sm90/launch_shape.h"
#include "torch_ops/core/gemm/sm90/linear_plans.h"

namespace torch_ops {
namespace {

// Once the tensor cores are the limit, the two back ends run at the same rate, and what decides is
// whose tiles fit the problem. cuBLASLt has more shapes, so its time stays near the floor. This is
// on the cost model's scale, with the factors that left the fewest losses among random calls.
double cublaslt_estimate_us(const LinearProblem& problem, const DeviceDescription& device) {
  constexpr double kLaunchUs = 2.0;
  constexpr double kTensorSlowness = 1.14;
  constexpr double kDramSlowness = 1.6;
  constexpr double kTransposedFactor = 0.85;  // The model flatters our transposed tiles.
  constexpr double kSecondKernelUs = 4.1;
  constexpr double kActivationUsPerSum = 8.6e-6;
  constexpr double kResidualUsPerSum = 1.6e-6;
  const auto m = static_cast<double>(problem.m);
  const auto n = static_cast<double>(problem.n);
  const auto k = static_cast<double>(problem.k);
  const double tensor_us = 2 * m * n * k / (device.rates.flop_per_sm_us * device.sm_count);
  const double dram_us = 2 * (n * k + m * k + m * n) / device.rates.dram_bytes_per_us;
  double us = kLaunchUs + std::cbrt(std::pow(kTensorSlowness * tensor_us, 3) +
                                    std::pow(kDramSlowness * dram_us, 3));
  // However narrow the product, it takes this long to get through K.
  us = std::max(us, std::min(3.1 + 1e-3 * k, 6.8));
  if (problem.weight.transposed) us *= kTransposedFactor;
  if (problem.activation != Activation::kNone) us += kSecondKernelUs + kActivationUsPerSum * m * n;
  return problem.has_residual() ? us + kResidualUsPerSum * m * n : us;
}

const char* why_cublaslt_is_faster(const LinearGroup& group, const DeviceDescription& device,
                                   const RankedPlan& best) {
  const LinearProblem& problem = group.first();
  if (problem.batch_invariant || group.is_for_training()) return nullptr;
  if (!problem.weight_format.is_dense()) {
    // cuBLASLt needs a row-major copy of the codes, which only a small weight and a long x repay.
    const bool repays = problem.m >= 8192 && problem.n * problem.k <= 8 << 20 && problem.n >= 1024;
    // An SM partition may be too small for the clusters of all its FP8 kernels.
    return repays && !device.is_partition && cublaslt::float8_obstacle(group) == nullptr
               ? "cuBLASLt's FP8 kernels are faster for this many tokens"
               : nullptr;
  }
  // As in a weight's gradient, where the copy would be as large as the layer's input.
  if (problem.weight.transposed && problem.x.alignment_bytes < 16) {
    return "the Hopper kernel would have to copy x";
  }
  // cuBLASLt's kernels for odd sizes are slow, and it needs several launches for several layers.
  if (group.layers().size() > 1 || !problem.is_aligned() || problem.out_dtype != problem.dtype) {
    return nullptr;
  }
  if (problem.m > sm90::kMostDecodeTokens &&
      best.estimate_us > cublaslt_estimate_us(problem, device)) {
    const bool copies_x = problem.x.transposed && !problem.weight.transposed;
    return copies_x ? "the Hopper kernel would have to copy the transposed x"
                    : "the Hopper kernel's tiles fit this size badly";
  }
  constexpr int kLongK = 32768;
  if (problem.activation == Activation::kNone && problem.k >= kLongK &&
      best.plan.cluster.split_k == kMaxClusterBlocks) {
    return "the Hopper kernel cannot split this K among enough blocks";
  }
  return nullptr;
}

PlanChoice lowest_estimate(const std::vector<RankedPlan>& ranked) {
  require(!ranked.empty(), "no plan of the Hopper kernel fits");
  return {ranked.front().plan, concat("the lowest estimate among ", ranked.size(), " plans")};
}

}  // namespace

std::vector<RankedPlan> rank_sm90_plans(const LinearGroup& group, const DeviceDescription& device) {
  if (group.is_grouped()) return sm90::grouped::rank_plans(group, device);
  if (group.first().dtype == DType::kFloat32) return sm90::float32::rank_plans(group, device);
  return sm90::rank_linear_plans(group, device);
}

const char* plan_obstacle(const LinearGroup& group, const DeviceDescription& device,
                          const Plan& plan) {
  const auto* own = std::get_if<Sm90Plan>(&plan);
  if (group.is_for_training() && (own == nullptr || group.first().dtype == DType::kFloat32)) {
    return "only the 16-bit Hopper kernel keeps slopes, or sums several layers";
  }
  if (group.is_grouped() && (own == nullptr || group.first().dtype == DType::kFloat32)) {
    return "only the 16-bit Hopper kernel has plans for a grouped product";
  }
  if (own != nullptr) {
    if (group.first().dtype == DType::kFloat32) return sm90::float32::obstacle(group, device, *own);
    sm90::LaunchShape shape{};
    return sm90::lay_out(group, device, *own, shape);
  }
  const LinearProblem& problem = group.first();
  if (!problem.weight_format.is_dense()) {
    if (const char* why = sm90::obstacle(group, device)) return why;
    if (const char* why = cublaslt::float8_obstacle(group)) return why;
  }
  const bool sums_something = std::min({problem.m, group.largest_n(), problem.k}) > 0;
  return problem.batch_invariant && sums_something ? "cuBLASLt is not batch-invariant" : nullptr;
}

const char* why_always_cublaslt(LayerKind kind, const DeviceDescription& device) {
  if (const char* why = sm90::obstacle(kind.dtype, device)) return why;
  if (kind.has_unaligned_transpose && !kind.batch_invariant) {
    return "the Hopper kernel would have to copy an operand of this transposed layer";
  }
  return nullptr;
}

PlanChoice choose_plan(const LinearGroup& group, const DeviceDescription& device) {
  const LinearProblem& problem = group.first();
  if (group.is_grouped()) {
    const char* why = sm90::obstacle(group, device);
    require(why == nullptr, "this grouped product needs launch_portable_grouped: ", why);
    return lowest_estimate(rank_sm90_plans(group, device));
  }
  if (const auto plan = sm90::float32::plan_that_beats_cublaslt(group, device)) {
    return {*plan, "float32 with few rows"};
  }
  if (problem.dtype == DType::kFloat32 && problem.weight_format.is_dense() &&
      device.sm90_obstacle.empty() && !problem.batch_invariant) {
    return {CublasLtPlan{}, "the float32 kernel would be slower, or does not take this call"};
  }
  // Our kernel has to copy a transposed weight that TMA cannot address. From this many tokens on,
  // that still beats cuBLASLt's kernels for odd sizes, which are slower yet with an epilogue.
  const bool is_plain =
      !problem.has_bias() && !problem.has_residual() && problem.activation == Activation::kNone;
  const int least_tokens_for_copy = is_plain ? 256 : 32;
  const bool copies_weight = group.has_transposed_weight() && !sm90::can_read_transposed(group) &&
                             problem.m < least_tokens_for_copy && !problem.keeps_slope;
  const char* why =
      why_always_cublaslt({problem.dtype, copies_weight, problem.batch_invariant}, device);
  if (why == nullptr) why = sm90::obstacle(group, device);
  const auto ranked = why == nullptr ? rank_sm90_plans(group, device) : std::vector<RankedPlan>();
  if (ranked.empty()) {
    const int segments = sm90::segments_of(problem);
    require(why != nullptr || device.resident_clusters[segments] > 0,
            "batch_invariant=True splits this packed layer's K among ", segments,
            " blocks, but this stream's SMs cannot hold such a cluster");
    if (why == nullptr) why = "no plan of the Hopper kernel fits";
    require(problem.weight_format.is_dense(), "no kernel takes this weight format: ", why);
    require(!group.is_for_training(), "slopes and summed layers need the Hopper kernel, but ", why);
    require(plan_obstacle(group, device, CublasLtPlan{}) == nullptr,
            "batch_invariant=True needs the Hopper kernel, but ", why);
    return {CublasLtPlan{}, why};
  }
  if (const char* faster = why_cublaslt_is_faster(group, device, ranked.front())) {
    return {CublasLtPlan{}, faster};
  }
  return lowest_estimate(ranked);
}

}  // namespace torch_ops
