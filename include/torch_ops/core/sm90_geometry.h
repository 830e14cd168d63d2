// The released names for gemm/sm90/launch_shape.h. Only users' programs include it.
#pragma once

#include <algorithm>

#include "torch_ops/core/gemm/sm90/launch_shape.h"
#include "torch_ops/core/sm90_config.h"
#include "torch_ops/core/tile_scheduler.h"

namespace torch_ops::sm90 {

struct SharedLayout {
  int stages;
  int stage_boxes;
  int stage_bytes;
  int x_offset;
  int box_pair_bytes;
  int inbox_offset;
  int staging_offset;
  int staging_tokens;
  int borrowed_tokens;
  int barrier_offset;
  int total_bytes;
};

struct Geometry {
  int config;
  int clusters;
  TileScheduler tiles;
  SharedLayout shared;
  int weight_piece_bytes;
  std::int64_t repacked_weight_bytes;
  std::int64_t repacked_x_bytes;

  static Geometry of(const LaunchShape& shape) {
    const auto& [ring, partials, staging, barriers_offset, group_table_bytes] = shape.storage;
    const auto* config = std::ranges::find_if(kKernelConfigs, [&](const KernelConfig& each) {
      return each.weights() == kKernels[shape.kernel].weights_per_tile() &&
             each.max_rows() >= shape.grid.tile.features &&
             each.max_tokens >= shape.grid.tile.tokens;
    });
    return {static_cast<int>(config - kKernelConfigs.begin()),
            shape.clusters,
            TileScheduler::of({shape.grid, shape.layers}),
            {ring.stages, ring.k_tiles_per_stage, ring.stage_bytes, ring.x_offset,
             ring.k_tile_bytes, partials.offset, staging.offset, staging.tokens,
             staging.borrowed_tokens, barriers_offset, shape.storage.total_bytes()},
            shape.weight_piece_bytes,
            shape.repacked_weight_bytes,
            shape.repacked_x_bytes};
  }

  // For CostModel::estimate_us.
  operator LaunchShape() const {
    const StorageLayout storage{
        {shared.stages, shared.stage_boxes, shared.stage_bytes, shared.box_pair_bytes,
         tiles.tile_rows * kBoxRowBytes, shared.x_offset},
        {shared.inbox_offset, ceil_div(tiles.tile_tokens / kTokenGroup, tiles.cluster.split_k),
         shared.inbox_offset == 0},
        {shared.staging_offset, shared.staging_tokens, shared.borrowed_tokens},
        shared.barrier_offset};
    return {config,       clusters,           tiles.parts().grid,    tiles.parts().layers, storage,
            kBoxRowBytes, weight_piece_bytes, repacked_weight_bytes, repacked_x_bytes};
  }
};

inline const char* lay_out(const LinearGroup& group, const DeviceDescription& device,
                           const Sm90Plan& plan, Geometry& geometry) {
  LaunchShape shape{};
  const char* why = lay_out(group, device, plan, shape);
  if (why == nullptr) geometry = Geometry::of(shape);
  return why;
}

inline const char* lay_out(const LinearProblem& layer, const DeviceDescription& device,
                           const Sm90Plan& plan, Geometry& geometry) {
  return lay_out(LinearGroup(layer), device, plan, geometry);
}

inline const char* obstacle(const LinearProblem& layer, const DeviceDescription& device) {
  return obstacle(LinearGroup(layer), device);
}

}  // namespace torch_ops::sm90
