// A row of kKernels at compile time, and how its consumers hold a tile.
#pragma once

#include "torch_ops/core/gemm/sm90/kernel_table.h"
#include "torch_ops/core/gemm/sm90/storage_layout.h"
#include "torch_ops/core/gemm/sm90/tile_grid.h"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/shared_memory.cuh"

namespace torch_ops::sm90 {

struct WarpPlace {
  int in_block;
  int team;  // These two mean something only for a consumer's warp.
  int in_team;
};

template <class ElementType, int kRow, WeightEncoding kWeightEncoding>
struct Config {
  using Element = ElementType;  // Of x, the bias and a 16-bit output.
  static constexpr WeightEncoding kEncoding = kWeightEncoding;

  static constexpr Operands kOperands = kKernels[kRow].weights.operands;
  static constexpr bool kHasTransposedX = kKernels[kRow].weights.has_transposed_x;
  static constexpr bool kIsGrouped = kKernels[kRow].is_grouped();
  static constexpr int kGatherWarps = kIsGrouped ? kKernels[kRow].x_warps() : 0;
  static constexpr int kConsumers = kKernels[kRow].budget.consumers;
  static constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
  static constexpr int kTeams = kKernels[kRow].budget.teams;
  static constexpr int kTeamWarps = kConsumerThreads / kWarpThreads;
  static constexpr int kConsumerWarps = kTeams * kTeamWarps;  // Of all teams. The producers follow.
  static constexpr bool kIsPingPong = kKernels[kRow].is_ping_pong();
  static_assert(!kIsPingPong || kConsumers == 1);
  static constexpr int kWeights = kKernels[kRow].weights_per_tile();
  // A consumer has kOutputTiles MMA tiles of each weight.
  static constexpr int kMmaTiles = kKernels[kRow].budget.mma_tiles;
  static constexpr int kOutputTiles = kMmaTiles / kWeights;
  static constexpr int kFragments = kKernels[kRow].budget.max_tokens / kFragmentTokens;
  static constexpr MmaWidths kWidths = kKernels[kRow].widths;

  static constexpr int kLaunchRegisters = kKernels[kRow].launch_registers();
  static constexpr int kConsumerRegisters = kKernels[kRow].budget.consumer_registers;
  static constexpr bool kMovesRegisters = kConsumerRegisters > 0;
  // What setmaxnreg leaves the producers' warpgroup once the consumers have taken theirs.
  static constexpr int kProducerRegisters =
      kLaunchRegisters + kTeams * kConsumers * (kLaunchRegisters - kConsumerRegisters);

  // One thread's share of a tile: four sums of each fragment, as wgmma.cuh lays them out.
  using Accumulators = float[kMmaTiles][4 * kFragments];

  static __device__ __forceinline__ WarpPlace own_warp() {
    const int warp = device::warp_uniform(threadIdx.x / kWarpThreads);
    const int team = kIsPingPong ? warp / kTeamWarps : 0;
    return {warp, team, warp - team * kTeamWarps};
  }

  static __device__ __forceinline__ int consumer_of(int team_warp) {
    return kIsPingPong ? 0 : team_warp / 4;
  }

  // Which weight a consumer's MMA tile multiplies, and where it starts within the block's tile.
  static __device__ __forceinline__ constexpr int weight_of(int mma) { return mma / kOutputTiles; }
  static __device__ __forceinline__ constexpr int first_feature_of(int consumer, int mma) {
    return (consumer * kOutputTiles + mma % kOutputTiles) * kMmaFeatures;
  }

  // `tile`, with its features moved to the rows that hold this weight. A gated stack has gate and
  // up rows in one matrix. If they are interleaved, weight 0 is the first half of the rows that the
  // tile needs, and weight 1 the second half.
  static __device__ __forceinline__ WorkTile weight_rows(const TileGrid& grid, WorkTile tile,
                                                         int weight) {
    if constexpr (kIsGrouped && kWeights == 2) {
      tile.first_feature += grid.interleaves_gate ? tile.first_feature + weight * tile.features
                                                  : weight * grid.problem.features;
    }
    return tile;
  }
  // The index of that weight among the launch's tensor maps.
  static __device__ __forceinline__ int matrix_of(WorkTile tile, int weight) {
    return kIsGrouped ? 0 : tile.layer + weight;
  }

  // With one fragment, a warp that decodes is bound by the instructions that it issues, and
  // mma.sync needs fewer than wgmma. The two sum alike, to the bit.
  static TORCH_OPS_HOST_DEVICE constexpr bool uses_wgmma(int tokens) {
    return kOperands != Operands::kDecoded || tokens > kFragmentTokens;
  }

  static constexpr bool kCanSplitK = !kIsPingPong && !kKernels[kRow].weights.sums_segments;
  static constexpr bool kCanShareK = kKernels[kRow].can_share_k();
  static __device__ __forceinline__ int consumers_along_k(const StorageLayout& layout) {
    return kCanShareK ? layout.ring.consumers_along_k : 1;
  }

  // The part of the output that one of a consumer's MMA tiles holds.
  static __device__ __forceinline__ WorkTile mma_tile_of(WorkTile tile, int consumer, int mma) {
    const int first = first_feature_of(consumer, mma);
    return {tile.first_feature + first, clipped_size(first, kMmaFeatures, tile.features),
            tile.first_token, tile.tokens, tile.layer};
  }
};

// These indices are read anew at each use, so that they hold no register across the mainloop.
__device__ __forceinline__ int warpgroup_thread() {
  return static_cast<unsigned>(device::thread_index_afresh()) % kWarpgroupThreads;
}
__device__ __forceinline__ int warp_lane() { return warpgroup_thread() % kWarpThreads; }

// The first of this thread's two features in an MMA tile. The other is 8 further.
__device__ __forceinline__ int thread_feature() {
  const int thread = warpgroup_thread();
  return thread / kWarpThreads * 16 + thread % kWarpThreads / 4;
}

// The first of this thread's two tokens in a fragment. The other is the next.
__device__ __forceinline__ int thread_token() { return warpgroup_thread() % 4 * 2; }

// The first named barrier of each kind. There is one for each team, or for each consumer.
enum NamedBarrier : int { kTeamBarrier = 1, kConsumerBarrier = 3, kTurnBarrier = 6 };

// All consumers of one tile.
template <class Config>
__device__ __forceinline__ void sync_team(int team) {
  device::sync_threads(kTeamBarrier + team, Config::kConsumerThreads);
}

// The four warps of one consumer, which is numbered across both teams.
__device__ __forceinline__ void sync_consumer(int consumer) {
  device::sync_threads(kConsumerBarrier + consumer, kWarpgroupThreads);
}

}  // namespace torch_ops::sm90
