// What each block of a grouped product works out first, and keeps in shared memory.
#pragma once

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/core/gemm/sm90/sizes.h"
#include "torch_ops/core/gemm/weight_stack.h"

namespace torch_ops::sm90 {

// A warp finds a tile's group in two votes.
inline constexpr int kMostGroups = kWarpThreads * kWarpThreads;

// A step is a cluster tile's extent along the tokens. Both numbers count from the first group on.
struct GroupBoundary {
  int row;
  int step;
};

struct GroupTable {
  // With offsets, each group is an entry. With unsorted pairs each pair is one: the first pair of a
  // group stands for the whole group, and the others are empty. Only pairs use these two arrays.
  int entry_groups[kMostUnsortedPairs];
  int row_tokens[kMostUnsortedPairs];
  // Entry e reaches from boundary e to boundary e + 1. The array continues behind the struct.
  GroupBoundary boundaries[1];

  static constexpr int bytes_for(int groups) {
    return static_cast<int>(sizeof(GroupTable) +
                            round_up(groups, kWarpThreads) * sizeof(GroupBoundary));
  }
};

}  // namespace torch_ops::sm90
