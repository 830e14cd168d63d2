// out = epilogue(x @ weight.T) on Hopper, from one token to any number.
//
//   producers --TMA--> [ ring of stages ] --wgmma--> consumers --(split-K)--> epilogue
//
// The weight takes wgmma's fixed 64-row side and the tokens its free side, so a batch of 8 costs
// the tensor cores a batch of 8. Sibling layers only add tiles, and a gated layer's tile has the
// same rows of two weights.
#pragma once

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/producer.cuh"
#include "gemm/sm90/split_k.cuh"
#include "gemm/sm90/unaligned_producer.cuh"

namespace torch_ops::sm90 {

template <class V>
__device__ __forceinline__ void run_consumer(const Block& block, int warp) {
  const TileScheduler& tiles = block.params.tiles;
  Mainloop<V> mainloop(block, warp / 4);
  const Epilogue<V> epilogue(block, warp);
  Accumulator<V> sums;
  for (int patch = cluster::index(); patch < tiles.patches(); patch += cluster::count()) {
    Tile tile = block.tile(patch);
    wait_for_previous_kernel();
    if constexpr (!V::kIsGated) epilogue.prepare(tile);
    mainloop.multiply(sums, tile.tokens);
    const int last_slot = mainloop.last_slot();
    // After the last tile nothing refills the slot, so the epilogue can use it even so.
    const bool is_last = patch + cluster::count() >= tiles.patches();
    if (block.params.shared.borrowed_tokens == 0 || is_last) mainloop.release_last_slot();
    if (tiles.cluster.split_k > 1) tile = reduce_across_splits<V>(block, warp, tile, sums);
    epilogue.store(tile, sums, last_slot);
    __syncwarp();
  }
  epilogue.finish();
}

// What the register file has left for the producers' warpgroup.
template <class V>
inline constexpr int kProducerRegisters =
    V::kLaunchRegisters * (V::kConsumers + 1) - V::kConsumers * V::kConsumerRegisters;

// After the consumers' warps come x's producer and then the weight's.
template <class V>
__global__ __maxnreg__(V::kLaunchRegisters) void linear_kernel(
    const __grid_constant__ Params<V::kLayers> params) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const Block block{params, params.x, params.layers, shared_address(shared), V::kHasSiblings};
  const ClusterShape shape = params.tiles.cluster;
  const int warp = warp_uniform(threadIdx.x / kWarpThreads);
  constexpr int kConsumerWarps = V::kConsumerThreads / kWarpThreads;
  const int producer = warp - kConsumerWarps;

  if (producer == 0) {
    prefetch_descriptors<V>(block);
  } else if (producer == 1) {
    prefetch_first_weights<V>(block);
  } else if (warp == 0 && elect_one_lane()) {
    // Every lane of a copying warp reports for itself.
    const int fillers = block.copies_weight<V>() ? 1 + kWarpThreads : kProducerWarps;
    block.ring().initialize(params.shared.stages, fillers, kConsumerWarps * shape.group_blocks());
    mbarrier::initialize(block.inbox_barrier(), 1);
    mbarrier::publish_initialization();
  }
  __syncthreads();
  if (shape.blocks() > 1) cluster::meet();

  if (producer >= 0) {
    if constexpr (V::kConsumerRegisters > 0) shrink_warpgroup_registers<kProducerRegisters<V>>();
    if (producer > 0 && block.copies_weight<V>()) {
      run_unaligned_producer<V>(block, producer - 1);
    } else if (producer < kProducerWarps) {
      run_producer<V>(block, /*is_weight=*/producer == 1);
    }
    if (shape.split_k > 1) wait_until_inboxes_are_free(block);
  } else {
    if constexpr (V::kConsumerRegisters > 0) grow_warpgroup_registers<V::kConsumerRegisters>();
    run_consumer<V>(block, warp);
  }
}

}  // namespace torch_ops::sm90
