// An estimate of the Hopper kernel's time, to rank plans by.
#pragma once

#include "torch_ops/core/device_description.h"
#include "torch_ops/core/sm90_geometry.h"

namespace torch_ops::sm90 {

// The formula is a count of what each unit has to do; these are the prices, fitted to timings of an
// H100 by bench/fit_cost_model.py, which rewrites the values here. All of them are positive.
struct CostModel {
  // The units work side by side, so a wave takes a soft maximum of their times: this norm.
  double norm = 5.23;
  double tensor_us_per_token = 0.00132;  // For one slab and box.
  double tensor_floor_tokens = 31.9;       // A narrower instruction is bound by reading its slab.
  double issue_us_per_box = 0.0668;
  double issue_us_per_stage = 0.0789;
  double load_latency_us = 1.08;
  double sm_us_per_mb = 3.82;  // Into one SM.
  double dram_us_per_mb = 0.287;
  double reread_us_per_mb = 0.214;  // Weights that both halves of L2 must hold.
  double l2_us_per_mb = 0.136;
  double short_burst = 0.0457;  // DRAM is slower when a row is read 128 bytes at a time.
  double sparse_dram = 0.478;  // Fewer SMs do not quite saturate DRAM.
  double merged_share = 0.3;  // What is left of reads that a whole GPC makes at once.
  double drifted_share = 0.271;  // The same after the first wave, when blocks have drifted apart.
  double merging_streams = 10;  // With this many different boxes in demand, none are merged.

  // Under the power limit, work costs time even where it is not the bottleneck.
  double power_us_per_gflop = 0.00629;
  double power_us_per_l2_mb = 0.000609;
  double power_us_per_sm_mb = 5.78e-05;
  double power_us_per_operand_mb = 8.29e-05;

  // What nothing hides.
  double launch_us = 0.521;
  double cluster_us = 0.276;
  double multicast_us_per_box = 5.33e-05;
  double exclusive_sm_us = 1.34;  // The next kernel cannot start beside this one.
  double crowding = 0.114;        // It can, but then its blocks land unevenly.
  double lone_crowding = 0.174;  // More so without clusters.
  double doubling = 0.12;         // Two blocks of this kernel share an SM.
  double first_stage_us_per_mb = 5.77;
  double tile_us = 0.00981;
  double store_us_per_mb = 7.82;
  double hidden_store_us_per_mb = 1.44;
  double split_us = 0.358;
  double split_us_per_block = 0.0152;
  double split_us_per_mb = 48.1;
  double split_barrier_us = 0.0798;
  double wide_kernel_us = 0.285;  // Its longer code.

  [[nodiscard]] double estimate_us(const DeviceDescription& device, const Geometry& geometry) const;
};

}  // namespace torch_ops::sm90
