// An estimate of the Hopper kernel's time, to rank plans by.
#pragma once

#include "torch_ops/core/device_description.h"
#include "torch_ops/core/sm90_geometry.h"

namespace torch_ops::sm90 {

// The formula is a count of what each unit has to do; these are the prices, fitted to timings of an
// H100 by bench/fit_cost_model.py, which rewrites the values here. All of them are positive.
struct CostModel {
  // The units work side by side, so a wave takes a soft maximum of their times: this norm.
  double norm = 5.28;
  double tensor_us_per_token = 0.00125;  // For one slab and box.
  double tensor_floor_tokens = 23.8;       // A narrower instruction is bound by reading its slab.
  double issue_us_per_box = 0.0816;
  double issue_us_per_stage = 0.0534;
  double load_latency_us = 1.1;
  double sm_us_per_mb = 3.43;  // Into one SM.
  double dram_us_per_mb = 0.286;
  double reread_us_per_mb = 0.239;  // Weights that both halves of L2 must hold.
  double l2_us_per_mb = 0.139;
  double short_burst = 0.0613;  // DRAM is slower when a row is read 128 bytes at a time.
  double sparse_dram = 0.352;  // Fewer SMs do not quite saturate DRAM.
  double merged_share = 0.229;  // What is left of reads that a whole GPC makes at once.
  double drifted_share = 0.168;  // The same after the first wave, when blocks have drifted apart.
  double merging_streams = 8.24;  // With this many different boxes in demand, none are merged.

  // Under the power limit, work costs time even where it is not the bottleneck.
  double power_us_per_gflop = 0.00492;
  double power_us_per_l2_mb = 0.000549;
  double power_us_per_sm_mb = 6.53e-05;
  double power_us_per_operand_mb = 9.44e-05;

  // What nothing hides.
  double launch_us = 0.711;
  double cluster_us = 0.214;
  double multicast_us_per_box = 7.24e-05;
  double exclusive_sm_us = 1.28;  // The next kernel cannot start beside this one.
  double crowding = 0.0928;        // It can, but then its blocks land unevenly.
  double lone_crowding = 0.112;  // More so without clusters.
  double doubling = 0.103;         // Two blocks of this kernel share an SM.
  double first_stage_us_per_mb = 6.14;
  double tile_us = 0.0118;
  double store_us_per_mb = 14.9;
  double hidden_store_us_per_mb = 3.5;
  double split_us = 0.273;
  double split_us_per_block = 0.0205;
  double split_us_per_mb = 44.6;
  double split_barrier_us = 0.066;
  double wide_kernel_us = 0.38;  // Its longer code.

  [[nodiscard]] double estimate_us(const DeviceDescription& device, const Geometry& geometry) const;
};

}  // namespace torch_ops::sm90
