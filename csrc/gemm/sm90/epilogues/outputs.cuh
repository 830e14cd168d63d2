// Where a launch's outputs lie in global memory: the kernel arguments that all epilogues share.
#pragma once

#include <algorithm>

#include "gemm/sm90/launch.h"

namespace torch_ops::sm90 {

// [tokens, features] in global memory.
template <class Data>
struct GlobalMatrix {
  Data* data;
  std::int64_t stride;
};

template <int kOutputs>
struct OutputParams {
  bool is_aligned;  // The outputs and a residual can move 16 bytes at a time.
  bool uses_tma;
  GlobalMatrix<void> layers[kOutputs];
};

template <int kOutputs>
struct OutputMaps {
  CUtensorMap layers[kOutputs][2];  // For the tokens in the borrowed stage, and for the rest.
};

template <int kOutputs>
void describe_outputs(const Launch& launch, OutputParams<kOutputs>& params,
                      OutputMaps<kOutputs>& maps) {
  const TileGrid& grid = launch.shape.grid;
  const std::span<const LinearProblem> outputs = launch.group.outputs();
  params.is_aligned = launch.shape.has_aligned_outputs;
  // TMA stores pay off when the block has a next tile to get on with. But a box has a fixed size,
  // so it would overwrite the neighbour of a ragged MMA tile, or the next group's rows.
  params.uses_tma =
      params.is_aligned && !launch.group.is_grouped() && outputs[0].out_dtype == outputs[0].dtype &&
      grid.cluster_tile_count() > launch.shape.clusters && grid.tile.features % kMmaFeatures == 0 &&
      grid.cluster.split_k == 1 && !kKernels[launch.shape.kernel].is_ping_pong();
  const int borrowed =
      std::min(launch.shape.storage.output_buffer.borrowed_tokens, grid.tile.tokens);
  const int box_tokens[] = {borrowed, grid.tile.tokens - borrowed};
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const LinearProblem& layer = outputs[i];
    params.layers[i] = {launch.pointers[i].out, layer.out.stride};
    for (int box = 0; box < 2 && params.uses_tma; ++box) {
      if (box_tokens[box] == 0) continue;
      maps.layers[i][box] =
          runtime::tensor_map({launch.pointers[i].out, layer.m, layer.n, 2 * layer.out.stride},
                              {box_tokens[box], kMmaFeatures});
    }
  }
}

}  // namespace torch_ops::sm90
