// Plans for grouped products. The host does not know the groups' sizes, so it plans for likely
// ones. A plan's tokens are the most that a tile holds.
#pragma once

#include <vector>

#include "torch_ops/core/gemm/planner.h"

namespace torch_ops::sm90::grouped {

// The most promising first.
std::vector<RankedPlan> rank_plans(const LinearGroup& group, const DeviceDescription& device);

}  // namespace torch_ops::sm90::grouped
