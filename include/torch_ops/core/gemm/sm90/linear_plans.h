// The plans of the 16-bit Hopper kernel for all but grouped products: which ones are worth pricing.
#pragma once

#include <vector>

#include "torch_ops/core/gemm/planner.h"

namespace torch_ops::sm90 {

// Up to this M, a layer's time is that of reading its weight.
inline constexpr int kMostDecodeTokens = 128;

// Those that can run, with the cost model's lowest estimate first.
std::vector<RankedPlan> rank_linear_plans(const LinearGroup& group,
                                          const DeviceDescription& device);

}  // namespace torch_ops::sm90
