// An estimate of the Hopper kernel's time, to rank plans by.
#pragma once

#include "torch_ops/core/device_description.h"
#include "torch_ops/core/gemm/sm90/launch_shape.h"

namespace torch_ops::sm90 {

// The formula counts what each unit has to do, and these are the prices. bench/fit_cost_model.py
// fits them to timings of a Hopper GPU and rewrites the values here. It fits for the ranking, so a
// price can stand in for effects that have no term: they are not hardware specifications.
struct CostModel {
  // The units work side by side, so a wave takes a soft maximum of their times: this norm.
  double norm = 5.3;
  double tensor_us_per_token = 0.00126;  // For one MMA tile and k-tile.
  double tensor_floor_tokens = 34.1;     // A narrower instruction is bound by reading its weights.
  double issue_us_per_box = 0.0569;
  double issue_us_per_stage = 0.121;
  double load_latency_us = 0.578;
  double slot_use = 2.57;  // How long consumers hold a stage, over the time to multiply it.
  double sm_us_per_mb = 4.64;
  double tpc_us_per_mb = 3.81;
  double l2_us_per_mb = 0.151;
  double dram_us_per_mb = 0.293;
  double reread_us_per_mb = 0.188;     // Weights that both halves of L2 must hold.
  double short_burst = 0.061;          // DRAM is slower when rows come 128 bytes at a time.
  double transposed_burst = 0.00963;   // The same for a transposed weight.
  double sparse_readers = 0.301;       // DRAM is slower when some SMs are idle.
  double transposed_readers = 0.0804;  // Added for transposed tiles that take a whole SM.
  double merged_share = 0.194;         // What is left of reads that a whole GPC makes at once.
  double merging_streams = 13.5;       // With this many different boxes in demand, few are merged.

  // Work slows the rest even where it is not the bottleneck, not least through the power limit.
  double drag_us_per_gflop = 0.046;
  double drag_us_per_l2_mb = 0.00057;

  // What nothing hides.
  double launch_us = 0.937;
  double cluster_us = 0.128;
  double exclusive_sm_us = 0.714;       // The next kernel cannot start beside this one.
  double crowding = 0.0398;             // It can start, but its blocks land unevenly.
  double lone_crowding = 0.109;         // The same for a launch without clusters.
  double token_pair_crowding = 0.0284;  // Added to `crowding` if blocks share a weight.
  double doubling = 1.31;               // Some blocks of this kernel share an SM.
  double doubling_us = 0.846;
  double last_stage = 0.877;  // The share of a stage's products left after the last load.
  double tile_us = 0.273;
  double store_us_per_mb = 13.3;
  double hidden_store_us_per_mb = 13.4;
  double ragged_store_us_per_mb = 5.96;  // A tile's rows end within a line.
  double one_consumer_store_us_per_mb = 9.74;
  double two_tile_store_us_per_mb = 4.17;  // Each consumer has twice the sums to go through.
  double unaligned_store_us_per_mb = 61.7;
  double dram_write_us_per_mb = 0.279;
  double activation_us_per_mb = 24.4;  // These two are for each MB of output.
  double residual_us_per_mb = 19.8;
  double unaligned_residual_us_per_mb = 738;
  double lone_store_us_per_mb = 118;  // With ping-pong, where one warpgroup stores the whole tile.
  double residual_pass_us = 0.668;    // Ping-pong waits for the residual in each pass.
  double ping_pong_slowness = 0.947;
  double ping_pong_drag = 0.00226;  // For each doubling of K, as its smaller tiles drift apart.
  double segments_slowness = 1.05;
  double transposed_slowness = 1.04;
  double split_us = 0.0302;
  double split_us_per_token = 0.00892;
  double split_us_per_mb = 29.6;
  double split_barrier_us = 0.0136;
  double wide_kernel_us = 0.204;  // Any kernel but the decode one has longer code.

  // Packed weights only. A warp's work between its products takes its scheduler's time, which it
  // shares, and its own. These prices are for one strip and k-tile.
  double consumer_norm = 0;
  double scheduler_us_per_instruction = 0;
  double scheduler_us_per_token = 0;
  double warp_us_per_instruction = 0;
  double warp_us_per_token = 0;
  double warp_us_per_wgmma_wait = 0;
  double warp_us_per_stage = 0;
  double escape_instructions = 0;
  double block_scaling = 0;  // What scales add to the work for each token, with quantize_x.
  double first_stage_us_per_mb = 0;
  // Added to `crowding`. A block that decodes suffers more from sharing its SM with another.
  double odd_crowding = 0;   // Clusters of 3, 5 or 7 blocks land the least evenly.
  double wave_crowding = 0;  // A later cluster starts only when all of its places are free.

  static const CostModel& of(Operands operands);

  [[nodiscard]] double estimate_us(const DeviceDescription& device, const LaunchShape& shape) const;
};

}  // namespace torch_ops::sm90
