// The released names for gemm/sm90/tile_grid.h. Only users' programs include it.
#pragma once

#include <bit>

#include "torch_ops/core/gemm/sm90/tile_grid.h"

namespace torch_ops {

using BoxRange = sm90::KRange;

struct Tile {
  int first_row;
  int rows;
  int first_token;
  int tokens;
  int layer = 0;
};

struct LayerSeam {
  int end_row;
  int next_first_row;
};

struct ClusterPlace : sm90::ClusterCoord {
  using ClusterCoord::ClusterCoord;
  int row = feature;
};

// A TileGrid and its LayerBoundaries.
struct TileScheduler {
  int n;
  int m;
  int k_boxes;
  int tile_rows;
  int tile_tokens;
  ClusterShape cluster;
  int row_patches;
  int token_patches;
  int band_patches;
  int seam_count = 0;
  LayerSeam seams[kMaxLayers - 1] = {};

  struct Parts {
    sm90::TileGrid grid;
    sm90::LayerBoundaries layers;
  };
  static constexpr TileScheduler of(const Parts& parts) {
    const auto& [grid, layers] = parts;
    TileScheduler tiles{grid.problem.features,
                        grid.problem.tokens,
                        grid.k_tiles,
                        grid.tile.features,
                        grid.tile.tokens,
                        grid.cluster,
                        grid.cluster_tiles.features,
                        grid.cluster_tiles.tokens,
                        grid.raster_width,
                        layers.count};
    for (int i = 0; i < tiles.seam_count; ++i) {
      tiles.seams[i] = std::bit_cast<LayerSeam>(layers.boundaries[i]);
    }
    return tiles;
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr Parts parts() const {
    Parts parts{{{n, m},
                 k_boxes,
                 {tile_rows, tile_tokens},
                 cluster,
                 {row_patches, token_patches},
                 band_patches},
                {seam_count}};
    for (int i = 0; i < seam_count; ++i) {
      parts.layers.boundaries[i] = {seams[i].end_row, seams[i].next_first_row};
    }
    return parts;
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int patches() const {
    return parts().grid.cluster_tile_count();
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr Tile tile(int patch, ClusterPlace place) const {
    const Parts both = parts();
    const sm90::WorkTile tile = both.layers.locate(both.grid.work_tile(patch, place), both.grid);
    return {tile.first_feature, tile.features, tile.first_token, tile.tokens, tile.layer};
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr Tile tile_without_seams(int patch,
                                                                        ClusterPlace place) const {
    TileScheduler seamless = *this;
    seamless.seam_count = 0;
    return seamless.tile(patch, place);
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr BoxRange boxes(ClusterPlace place) const {
    return parts().grid.k_range(place);
  }
};

}  // namespace torch_ops
