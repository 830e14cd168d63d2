// An estimate of the Hopper kernel's time, to rank plans by.
#pragma once

#include "torch_ops/core/device_description.h"
#include "torch_ops/core/sm90_geometry.h"

namespace torch_ops::sm90 {

// The formula is a count of what each unit has to do; these are the prices, fitted to timings of an
// H100 by bench/fit_cost_model.py, which rewrites the values here. All of them are positive.
struct CostModel {
  // The units work side by side, so a wave takes a soft maximum of their times: this norm.
  double norm = 7.03;
  double tensor_us_per_token = 0.00131;  // For one slab and box.
  double tensor_floor_tokens = 25.2;       // A narrower instruction is bound by reading its slab.
  double issue_us_per_box = 0.079;
  double issue_us_per_stage = 0.0794;
  double load_latency_us = 1.25;
  double sm_us_per_mb = 4.06;  // Into one SM.
  double dram_us_per_mb = 0.302;
  double reread_us_per_mb = 0.286;  // Weights that both halves of L2 must hold.
  double l2_us_per_mb = 0.155;
  double merged_share = 0.234;  // What is left of reads that a whole GPC makes at once.
  double merging_streams = 8.57;  // With this many different boxes in demand, none are merged.

  // Under the power limit, work costs time even where it is not the bottleneck.
  double power_us_per_gflop = 0.00195;
  double power_us_per_l2_mb = 0.00035;
  double power_us_per_sm_mb = 5.14e-05;
  double power_us_per_operand_mb = 4.13e-05;

  // What nothing hides.
  double launch_us = 0.909;
  double cluster_us = 0.107;
  double multicast_us_per_box = 8.1e-05;
  double exclusive_sm_us = 1.08;  // The next kernel cannot start beside this one.
  double crowding = 0.0194;        // It can, but then its blocks land unevenly.
  double doubling = 0.103;         // Two blocks of this kernel share an SM.
  double first_stage_us_per_mb = 7.19;
  double tile_us = 0.00852;
  double store_us_per_mb = 36.3;
  double hidden_store_us_per_mb = 7.25;
  double split_us = 0.297;
  double split_us_per_block = 0.013;
  double split_us_per_mb = 56.6;
  double split_barrier_us = 0.0756;
  double wide_kernel_us = 0.376;  // Its longer code.

  [[nodiscard]] double estimate_us(const DeviceDescription& device, const Geometry& geometry) const;
};

}  // namespace torch_ops::sm90
