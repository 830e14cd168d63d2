#pragma once

#include <array>
#include <string>
#include <string_view>

namespace torch_ops {

inline constexpr int kMaxClusterBlocks = 8;  // The portable limit.

// What a GPU keeps up: in a pure read, and in 16-bit products at its power limit. The defaults were
// measured on an H100 SXM.
struct DeviceRates {
  double dram_bytes_per_us = 3.24e6;
  double flop_per_sm_us = 800e6 / 132;

  // Scales those by what the driver says of another GPU.
  static DeviceRates of(std::string_view name, int memory_khz, int bus_bits, int sm_khz);
};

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
  DeviceRates rates{};
};

}  // namespace torch_ops
