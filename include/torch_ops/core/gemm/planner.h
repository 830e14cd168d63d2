// Picks a plan. A pure function of the problem and the device's description, so it needs no GPU.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "torch_ops/core/device_description.h"
#include "torch_ops/core/gemm/linear_group.h"
#include "torch_ops/core/gemm/plan.h"

namespace torch_ops {

struct RankedPlan {
  Sm90Plan plan;
  double estimate_us;
};

// The legal plans of our own that are worth considering, the most promising first.
std::vector<RankedPlan> rank_sm90_plans(const LinearGroup& group, const DeviceDescription& device);

// Why the plan cannot run this problem, or null. Whether cuBLASLt accepts a named algorithm is
// for cuBLASLt to say.
const char* plan_obstacle(const LinearGroup& group, const DeviceDescription& device,
                          const Plan& plan);

// What picks a layer's back end before its sizes are known.
struct LayerKind {
  DType dtype;
  // The weight lies as [K, N], and TMA cannot address its rows or those of a contiguous x.
  bool has_unaligned_transpose;
  bool batch_invariant;
};

// Why choose_plan sends such a layer to cuBLASLt whatever its sizes, or null. If null, the Hopper
// kernel gets every group, and a single layer at all sizes but those where cuBLASLt is faster. A
// call can still differ in three ways: few rows of float32 may go to the float32 kernel, an
// unaligned transposed weight may go to the Hopper kernel if x has many rows, and any transposed
// weight goes to cuBLASLt if x is unaligned.
const char* why_always_cublaslt(LayerKind kind, const DeviceDescription& device);

struct PlanChoice {
  Plan plan;
  std::string reason;
};

// Throws if the problem asks for batch invariance and nothing can give it.
PlanChoice choose_plan(const LinearGroup& group, const DeviceDescription& device);

// The same for a single layer, which may then be written in braces.
inline std::vector<RankedPlan> rank_sm90_plans(const LinearProblem& layer,
                                               const DeviceDescription& device) {
  return rank_sm90_plans(LinearGroup(layer), device);
}
inline const char* plan_obstacle(const LinearProblem& layer, const DeviceDescription& device,
                                 const Plan& plan) {
  return plan_obstacle(LinearGroup(layer), device, plan);
}
inline PlanChoice choose_plan(const LinearProblem& layer, const DeviceDescription& device) {
  return choose_plan(LinearGroup(layer), device);
}

}  // namespace torch_ops
