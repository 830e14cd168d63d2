#include "torch_ops/core/cost_model.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "torch_ops/core/sm90_config.h"

namespace torch_ops::sm90 {
namespace {

constexpr double kBoxRowMb = kBoxRowBytes * 1e-6;

double soft_max(double norm, std::initializer_list<double> times) {
  const double longest = std::max(times);
  double sum = 0;
  for (const double time : times) {
    if (time > 0.4 * longest) sum += std::pow(time / longest, norm);
  }
  return longest * std::pow(sum, 1 / norm);
}

// What one block does for one tile.
struct TileWork {
  double boxes;
  double slabs;
  double tokens;
  double sm_mb;
  double l2_mb;
  double dram_mb;
  double reread_mb;
  double out_mb;
};

TileWork count_tile_work(const CostModel& model, const Geometry& geometry, bool one_wave) {
  const TileScheduler& tiles = geometry.tiles;
  const ClusterShape cluster = tiles.cluster;
  const double row_tiles = tiles.row_patches * cluster.along_rows;
  const double token_tiles = tiles.token_patches * cluster.along_tokens;
  TileWork work{};
  work.boxes = ceil_div(tiles.k_boxes, cluster.split_k);
  work.slabs = ceil_div(tiles.tile_rows, kSlabRows);
  work.tokens = tiles.tile_tokens;
  // Over many waves the ragged tiles average out; a pair still goes at its wider tile's pace.
  if (!one_wave) work.tokens = (work.tokens + std::min(work.tokens, tiles.m / token_tiles)) / 2;
  const double weight_mb = work.boxes * tiles.tile_rows * kBoxRowMb;
  const double x_mb = work.boxes * work.tokens * kBoxRowMb;
  work.sm_mb = weight_mb + x_mb;
  work.out_mb = tiles.tile_rows * work.tokens * 2e-6 / cluster.split_k;

  // A multicast read serves two blocks. Plain ones are merged within a GPC, the more often the
  // fewer different boxes are in demand.
  const auto share = [&](int sharers, double streams) {
    if (sharers > 1) return 1.0 / sharers;
    const double unmerged = 1 - std::exp(-streams * cluster.split_k / model.merging_streams);
    const double least = one_wave ? model.merged_share : model.drifted_share;
    return least + (1 - least) * unmerged;
  };
  const double band_tiles = tiles.band_patches * cluster.along_rows;
  work.l2_mb = weight_mb * share(cluster.along_tokens, one_wave ? row_tiles : band_tiles) +
               x_mb * share(cluster.along_rows, one_wave ? token_tiles : std::min(token_tiles, 128 / band_tiles));

  const double blocks = row_tiles * token_tiles * cluster.split_k;
  const double all_weight_mb = kBoxRowMb * tiles.k_boxes * tiles.n;
  const double all_x_mb = kBoxRowMb * tiles.k_boxes * tiles.m;
  constexpr double kResidentMb = 20;  // An x this small is still in L2 from its producer.
  work.dram_mb = (all_weight_mb + (all_x_mb > kResidentMb ? all_x_mb : 0)) / blocks;
  const double burst_boxes = geometry.shared.stage_boxes * cluster.along_tokens;
  work.dram_mb *= 1 + model.short_burst / (burst_boxes * burst_boxes);
  work.reread_mb = all_weight_mb * (1 - 1.0 / tiles.token_patches) / blocks;
  return work;
}

// `load` is the number of blocks on the busiest SM.
double mainloop_us(const CostModel& model, const SharedLayout& ring, const TileWork& work,
                   double blocks, double load, double idle_share) {
  const double width = std::max(work.tokens, (work.tokens + 2 * model.tensor_floor_tokens) / 2);
  const double tensor_us = work.boxes * work.slabs * width * model.tensor_us_per_token;
  const double steps = std::ceil(work.boxes / ring.stage_boxes);
  const double issue_us = work.boxes * model.issue_us_per_box + steps * model.issue_us_per_stage;
  // A slot is away for a load's latency and for the time it takes to use it.
  const double latency_us = (steps * model.load_latency_us + 1.5 * std::max(tensor_us, issue_us)) / ring.stages;
  const double dram_us = blocks * (work.dram_mb * model.dram_us_per_mb + work.reread_mb * model.reread_us_per_mb) * (1 + model.sparse_dram * idle_share);
  return soft_max(model.norm, {load * tensor_us, issue_us, steps > ring.stages ? latency_us : 0,
                               load * work.sm_mb * model.sm_us_per_mb, dram_us,
                               blocks * work.l2_mb * model.l2_us_per_mb});
}

double split_k_us(const CostModel& model, const Geometry& geometry, const TileWork& work) {
  const int split_k = geometry.tiles.cluster.split_k;
  if (split_k == 1) return 0;
  const double inbox_mb = 4e-6 * round_up(geometry.tiles.tile_rows, 16) *
                          round_up(static_cast<int>(work.tokens), kTokenGroup * split_k);
  return model.split_us + model.split_us_per_block * split_k + model.split_us_per_mb * inbox_mb +
         (geometry.shared.inbox_offset == 0 ? model.split_barrier_us : 0);
}

double power_us(const CostModel& model, const TileWork& work) {
  const double slab_boxes = work.slabs * work.boxes;
  return model.power_us_per_gflop * 2e-9 * slab_boxes * kSlabRows * kBoxK * work.tokens +
         model.power_us_per_l2_mb * work.l2_mb + model.power_us_per_sm_mb * work.sm_mb +
         model.power_us_per_operand_mb * slab_boxes * (kSlabRows + work.tokens) * kBoxRowMb;
}

// Measured rather than fitted: the sweep has aligned operands only.
double repacking_us(const Geometry& geometry) {
  constexpr double kUsPerByte = 0.68e-6;
  return kUsPerByte * static_cast<double>(geometry.repacked_weight_bytes + geometry.repacked_x_bytes);
}

}  // namespace

double CostModel::estimate_us(const DeviceDescription& device,
                              const Geometry& geometry) const {
  const TileScheduler& tiles = geometry.tiles;
  const SharedLayout& ring = geometry.shared;
  const int cluster_blocks = tiles.cluster.blocks();
  const int resident = device.resident_clusters[cluster_blocks];
  const bool persistent = geometry.clusters < tiles.patches();
  const bool shares_sm = ring.total_bytes <= kHalfSmSharedBytes &&
                         kKernelConfigs[geometry.config].blocks_per_sm > 1;
  const int wave = shares_sm && !persistent ? 2 * resident : resident;
  const TileWork work = count_tile_work(*this, geometry, tiles.patches() <= wave);

  const bool hides_stores = persistent && tiles.tile_rows % kSlabRows == 0;
  const double tile_end_us = tile_us + split_k_us(*this, geometry, work) +
                             work.out_mb * (hides_stores ? hidden_store_us_per_mb : store_us_per_mb);
  const auto wave_us = [&](int clusters) {
    if (clusters == 0) return 0.0;
    const double blocks = clusters * cluster_blocks;
    const double load = blocks > device.sm_count ? 2 : clusters > resident ? 1 + doubling : 1;
    return mainloop_us(*this, ring, work, blocks, load, std::max(0.0, 1 - blocks / device.sm_count)) + tile_end_us;
  };
  const int full_waves = tiles.patches() / wave;
  const double blocks = static_cast<double>(tiles.patches()) * cluster_blocks;
  double us = (full_waves > 0 ? full_waves * wave_us(wave) : 0) + wave_us(tiles.patches() % wave);
  if (shares_sm) us *= 1 + (cluster_blocks > 1 ? crowding : lone_crowding) * std::min(1.0, blocks / device.sm_count);
  us += blocks * power_us(*this, work);
  if (tiles.cluster.group_blocks() > 1) us += multicast_us_per_box * work.boxes;
  us += repacking_us(geometry);
  return us + launch_us + cluster_us * std::log2(cluster_blocks) +
         first_stage_us_per_mb * ring.stage_bytes * 1e-6 +
         (shares_sm ? 0 : exclusive_sm_us * std::min(1.0, blocks / device.sm_count)) +
         (geometry.config > 0 ? wide_kernel_us : 0);
}

}  // namespace torch_ops::sm90
