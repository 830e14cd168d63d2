#pragma once

#include "torch_ops/core/arithmetic.h"

namespace torch_ops {

// The blocks of a thread block cluster. Two side by side along the weight's rows (the features)
// need the same x, and two along the tokens the same weights, so they multicast their loads. That
// rectangle of blocks is repeated for every part of K. Ranks run along the features first and along
// K last.
struct ClusterShape {
  int along_rows = 1;
  int along_tokens = 1;
  int split_k = 1;

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int along_features() const { return along_rows; }
  // The blocks of one rectangle, which fill each other's stages.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int multicast_blocks() const {
    return along_rows * along_tokens;
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int blocks() const {
    return multicast_blocks() * split_k;
  }
  // The released name of multicast_blocks().
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int group_blocks() const {
    return multicast_blocks();
  }

  bool operator==(const ClusterShape&) const = default;
};

}  // namespace torch_ops
