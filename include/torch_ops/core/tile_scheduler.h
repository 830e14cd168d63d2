// Which block computes which part of the output.
#pragma once

#include "torch_ops/core/arithmetic.h"

namespace torch_ops {

// In one launch. Each makes the kernel's argument half a kilobyte longer.
inline constexpr int kMaxLayers = 4;

// Weight rows (columns of the output) by tokens (rows of the output), clipped to the problem.
// A block that only fills up its cluster gets an empty tile.
struct Tile {
  int first_row;
  int rows;
  int first_token;
  int tokens;
  int layer = 0;  // Whose rows these are.
};

// Several layers' rows are numbered end to end, each starting on a new tile.
struct LayerSeam {
  int end_row;
  int next_first_row;
};

// K in boxes, the unit that one TMA load brings.
struct BoxRange {
  int first;
  int count;
};

// Blocks side by side along the rows share tokens, those along the tokens share weights, and each
// such group is repeated for every part of K.
struct ClusterShape {
  int along_rows = 1;
  int along_tokens = 1;
  int split_k = 1;

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int group_blocks() const {
    return along_rows * along_tokens;
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int blocks() const {
    return group_blocks() * split_k;
  }
  bool operator==(const ClusterShape&) const = default;
};

// A block's place in its cluster. Ranks run along the rows first and along K last.
struct ClusterPlace {
  int row;
  int token;
  int split;

  // A cluster is one or two blocks wide along the rows and the tokens, so shifts can divide.
  TORCH_OPS_HOST_DEVICE constexpr ClusterPlace(ClusterShape shape, int rank)
      : row(rank & (shape.along_rows - 1)),
        token((rank >> (shape.along_rows - 1)) & (shape.along_tokens - 1)),
        split(rank >> (shape.along_rows + shape.along_tokens - 2)) {}
};

// The output is cut into patches of one tile for each block of a group. Cluster `worker` of
// `workers` takes patches worker, worker + workers, and so on.
//
// Patches are numbered band by band, a band being a few patches of weight rows over all tokens.
// Those that run together then form a near square, and the band's weights stay in L2. Every other
// band runs backwards, so it starts on the tokens that L2 still holds.
struct TileScheduler {
  int n;  // Where the last layer ends.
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

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int patches() const {
    return row_patches * token_patches;
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr Tile tile(int patch, ClusterPlace place) const {
    Tile tile = tile_without_seams(patch, place);
    for (const int row = tile.first_row; tile.layer < seam_count; ++tile.layer) {
      const LayerSeam seam = seams[tile.layer];
      if (row < seam.next_first_row) {
        tile.rows = clipped_size(row, tile_rows, seam.end_row);
        break;
      }
      tile.first_row = row - seam.next_first_row;
    }
    return tile;
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr Tile tile_without_seams(int patch,
                                                                        ClusterPlace place) const {
    int row_patch = patch;
    int token_patch = 0;
    if (token_patches > 1) {  // Decode kernels are short enough to feel two divisions.
      const int band = patch / (band_patches * token_patches);
      const int within = patch - band * band_patches * token_patches;
      const int width = clipped_size(band * band_patches, band_patches, row_patches);
      const int step = within / width;
      row_patch = band * band_patches + within - step * width;
      token_patch = band % 2 == 0 ? step : token_patches - 1 - step;
    }
    const int row = (row_patch * cluster.along_rows + place.row) * tile_rows;
    const int token = (token_patch * cluster.along_tokens + place.token) * tile_tokens;
    return {row, clipped_size(row, tile_rows, n), token, clipped_size(token, tile_tokens, m)};
  }

  // Never empty, given split_k <= k_boxes.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr BoxRange boxes(ClusterPlace place) const {
    if (cluster.split_k == 1) return {0, k_boxes};
    const int first = k_boxes * place.split / cluster.split_k;
    return {first, k_boxes * (place.split + 1) / cluster.split_k - first};
  }
};

}  // namespace torch_ops
