// What all warps of a block know: its shared memory, and its place in the cluster and the grid.
#pragma once

#include "gemm/sm90/shared_storage.cuh"
#include "torch_ops/core/gemm/sm90/tile_grid.h"
#include "torch_ops/device/cluster.cuh"

namespace torch_ops::sm90 {

struct Block {
  const TileGrid& grid;
  SharedStorage storage;
  int team;  // Of a consumer's warp: see ping_pong.cuh.
  KRange k_range = grid.k_range(coord());

  __device__ __forceinline__ ClusterCoord coord() const { return {grid.cluster, cluster::rank()}; }

  // The lowest rank among the blocks that fill each other's stages.
  __device__ __forceinline__ int first_multicast_rank() const {
    return cluster::rank() & -grid.cluster.multicast_blocks();
  }
  // The bit in which this block's rank differs from that of the block that needs the same operand,
  // or 0 if none does.
  __device__ __forceinline__ int x_peer_bit() const { return grid.cluster.along_features() - 1; }
  __device__ __forceinline__ int weight_peer_bit() const {
    return grid.cluster.along_tokens > 1 ? grid.cluster.along_features() : 0;
  }
};

}  // namespace torch_ops::sm90
