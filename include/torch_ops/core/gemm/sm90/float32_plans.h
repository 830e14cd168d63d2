// The plans of the float32 kernel for few rows. Its tile is fixed, and a plan's K is what a block's
// warps take in one step: "sm90_8x8x512_cluster1x1_split1_half" has four of them.
#pragma once

#include <optional>
#include <vector>

#include "torch_ops/core/gemm/planner.h"

namespace torch_ops::sm90::float32 {

inline constexpr int kTileRows = 8;  // If the layer is gated, half of them of each weight.
inline constexpr int kTileTokens = 8;
inline constexpr int kWarpK = 128;
inline constexpr int kMostWarps = 8;

// Why this plan cannot run, or null.
const char* obstacle(const LinearGroup& group, const DeviceDescription& device,
                     const Sm90Plan& plan);

// The most promising first.
std::vector<RankedPlan> rank_plans(const LinearGroup& group, const DeviceDescription& device);

// Nothing for another dtype, or where TF32 lets cuBLASLt use the tensor cores.
std::optional<Sm90Plan> plan_that_beats_cublaslt(const LinearGroup& group,
                                                 const DeviceDescription& device);

}  // namespace torch_ops::sm90::float32
