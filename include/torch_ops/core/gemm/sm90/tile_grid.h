// Which block computes which part of the output.
#pragma once

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/core/gemm/cluster_shape.h"
#include "torch_ops/core/gemm/linear_group.h"

namespace torch_ops::sm90 {

struct Extent {
  int features;
  int tokens;
};

// One block's part of the output, clipped to the problem. A block that only fills up its cluster
// gets an empty one.
struct WorkTile {
  int first_feature;
  int features;
  int first_token;
  int tokens;
  int layer = 0;  // Whose features these are.
  int group = 0;  // Whose tokens, in a grouped product.
};

// In k-tiles.
struct KRange {
  int first;
  int count;
};

// A block's position in its cluster.
struct ClusterCoord {
  int feature;
  int token;
  int split;

  // A cluster is one or two blocks wide along the features and the tokens, so shifts can divide.
  TORCH_OPS_HOST_DEVICE constexpr ClusterCoord(ClusterShape shape, int rank)
      : feature(rank & (shape.along_features() - 1)),
        token((rank >> (shape.along_features() - 1)) & (shape.along_tokens - 1)),
        split(rank >> (shape.along_features() + shape.along_tokens - 2)) {}
};

// The output, cut into cluster tiles: the tiles that the blocks of a cluster compute together.
//
// They are numbered in raster groups, each `raster_width` wide along the features and covering all
// tokens. The tiles that run at once then form a near square, and a group's weights stay in L2.
// Every other group runs backwards, so it starts on the tokens that L2 still holds:
//
//              features ->
//     tokens   0  1 | 10 11 | 12 13
//       |      2  3 |  8  9 | 14 15
//       v      4  5 |  6  7 | 16 17
struct TileGrid {
  Extent problem;  // Siblings' features are numbered end to end: see LayerBoundaries.
  int k_tiles;
  Extent tile;
  ClusterShape cluster;
  Extent cluster_tiles;  // For a grouped product, the most that any routing needs.
  int raster_width;
  bool interleaves_gate = false;  // See GateRows::kEven.

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int cluster_tile_count() const {
    return cluster_tiles.features * cluster_tiles.tokens;
  }

  // Where a cluster tile lies, if there are `steps` of them along the tokens.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr Extent raster(int cluster_tile, int steps) const {
    // Decode kernels are short enough to feel two divisions.
    if (steps <= 1) return {cluster_tile, 0};
    const int group = cluster_tile / (raster_width * steps);
    const int within = cluster_tile - group * raster_width * steps;
    const int width = clipped_size(group * raster_width, raster_width, cluster_tiles.features);
    const int step = within / width;
    return {group * raster_width + within - step * width, group % 2 == 0 ? step : steps - 1 - step};
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr WorkTile work_tile(int cluster_tile,
                                                                   ClusterCoord coord) const {
    const Extent place = raster(cluster_tile, cluster_tiles.tokens);
    const int feature = (place.features * cluster.along_features() + coord.feature) * tile.features;
    const int token = (place.tokens * cluster.along_tokens + coord.token) * tile.tokens;
    return {feature, clipped_size(feature, tile.features, problem.features), token,
            clipped_size(token, tile.tokens, problem.tokens)};
  }

  // Never empty, given split_k <= k_tiles.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr KRange k_range(ClusterCoord coord) const {
    if (cluster.split_k == 1) return {0, k_tiles};
    const int first = k_tiles * coord.split / cluster.split_k;
    return {first, k_tiles * (coord.split + 1) / cluster.split_k - first};
  }
};

// Where one sibling's features end in the grid, and the next one's begin. Each starts on a new
// tile.
struct LayerBoundaries {
  struct Boundary {
    int end;
    int next_first;
  };

  int count = 0;
  Boundary boundaries[kMaxLayers - 1] = {};

  // The grid's tile as a tile of its own layer.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr WorkTile locate(WorkTile tile,
                                                                const TileGrid& grid) const {
    for (const int feature = tile.first_feature; tile.layer < count; ++tile.layer) {
      const Boundary boundary = boundaries[tile.layer];
      if (feature < boundary.next_first) {
        tile.features = clipped_size(feature, grid.tile.features, boundary.end);
        break;
      }
      tile.first_feature = feature - boundary.next_first;
    }
    return tile;
  }
};

}  // namespace torch_ops::sm90
