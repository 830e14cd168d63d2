#pragma once

#include <array>
#include <string>

namespace torch_ops {

inline constexpr int kMaxClusterBlocks = 8;  // The portable limit.

// A GPU, or the partition of one that a stream may use.
struct DeviceDescription {
  std::string name;
  int compute_capability = 0;  // 10 * major + minor
  int sm_count = 0;
  // By cluster size: how many clusters run at once with one block on each SM. A cluster stays
  // within a GPC and GPCs differ in size, so this can be well under sm_count / size.
  std::array<int, kMaxClusterBlocks + 1> resident_clusters{};
  // Why the Hopper kernels cannot run here; empty if they can.
  std::string sm90_obstacle;
  bool is_partition = false;
};

}  // namespace torch_ops
