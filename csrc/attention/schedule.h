// How attention is divided among blocks.
#pragma once

#include "torch_ops/attention.h"
#include "torch_ops/core/arithmetic.h"
#include "torch_ops/core/device_description.h"

namespace torch_ops::attention {

// The two sides of one mma.sync. Up to 8 queries of one cache head share a pass over it.
inline constexpr int kTileTokens = 16;
inline constexpr int kBlockQueries = 8;
// The most partial results that are merged in one step: a block's warps, or a cluster's blocks.
inline constexpr int kMergeWidth = kMaxClusterBlocks;

// A block takes some queries of one sequence, and one split of its context. The host knows only the
// capacity, so the blocks work out their splits' bounds from the length.
struct Schedule {
  int query_groups;  // For each cache head.
  int splits;
  int warps;
  bool merges_in_cluster;  // Otherwise several splits go through the workspace.

  static Schedule of(const DecodeAttention& attention, int sm_count, bool is_hopper);

  [[nodiscard]] TORCH_OPS_HOST_DEVICE bool needs_merge_kernel() const {
    return splits > 1 && !merges_in_cluster;
  }
};

}  // namespace torch_ops::attention
