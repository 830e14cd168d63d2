// out = epilogue(x @ weight.T) on Hopper, from one token to any number.
//
//   producers --TMA--> [ ring of stages ] --wgmma--> consumers --(split-K)--> epilogue
//
// The weight takes wgmma's fixed side of 64 and the tokens its free side, so a batch of 8 costs
// the tensor cores a batch of 8. parts.cuh says what each template argument provides.
#pragma once

#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/parts.cuh"
#include "gemm/sm90/producer.cuh"
#include "gemm/sm90/split_k.cuh"

namespace torch_ops::sm90 {

struct XParams {
  bool evict_first;
  bool by_stage;
};

// The scalars come before the tensor maps, so that they span few lines of the constant cache.
template <class Config, class WeightPath, class Scheduler, class Epilogue>
struct KernelParams {
  TileGrid grid;
  StorageLayout storage;
  XParams x;
  typename Scheduler::Params scheduler;
  typename Epilogue::Params epilogue;
  typename WeightPath::Params weights;

  OperandMaps x_maps;
  typename WeightPath::Maps weight_maps;
  typename Epilogue::Maps epilogue_maps;

  static KernelParams of(Launch& launch) {
    KernelParams params{launch.shape.grid,
                        launch.shape.storage,
                        {launch.evicts_x_first(), launch.shape.loads_x_by_stage},
                        Scheduler::describe(launch)};
    Epilogue::describe(launch, params.epilogue, params.epilogue_maps);
    WeightPath::describe(launch, params.weights, params.weight_maps);
    params.x_maps = launch.map_x();
    return params;
  }
};

// x has a warp of its own, since issuing a load takes a warp about as long as a small k-tile takes
// the tensor cores.
template <class Config, class Scheduler, class Epilogue>
__device__ __forceinline__ void produce_x(const Block& block, const OperandMaps& maps,
                                          XParams params, const Scheduler& scheduler,
                                          const Epilogue& epilogue) {
  with_tma_producer(block, block.x_peer_bit(), params.evict_first, [&](auto producer) {
    scheduler.for_each_tile([&](WorkTile tile, bool /*is_last*/) {
      tile.first_token = warp_uniform(tile.first_token);
      tile.tokens = warp_uniform(tile.tokens);
      const CUtensorMap& map = maps.choose(tile.tokens < block.grid.tile.tokens);
      if (code_bits(Config::kEncoding) == 4 && params.by_stage) {
        const RingLayout& ring = block.storage.layout().ring;
        producer.load_tile_by_stages(ring.k_tiles_per_stage * ring.k_tile_bytes,
                                     [&](SharedAddress stage, int k, auto copy) {
                                       copy(stage, map, int3{0, tile.first_token, k});
                                     });
      } else {
        producer.load_tile(tile.tokens * kSwizzleRowBytes, [&](KTile k_tile, int k, auto copy) {
          copy(k_tile.x(), map, k * kTileK, tile.first_token);
        });
      }
      epilogue.prefetch_after_loads(tile);
    });
    // The block must not exit while its peers can still arrive on its barriers.
    if (block.grid.cluster.multicast_blocks() > 1) producer.drain();
  });
}

template <class Config, class WeightPath, class Scheduler, class Epilogue>
__device__ __forceinline__ void consume(const Block& block, int warp, WeightPath& weights,
                                        const Scheduler& scheduler, const Epilogue& epilogue) {
  Mainloop<Config, WeightPath> mainloop(block, weights, warp / 4);
  typename Config::Accumulators sums;
  // Without the attribute, nvcc makes this lambda a call and spills the accumulators.
  scheduler.for_each_tile([&](WorkTile tile, bool is_last) __attribute__((always_inline)) {
    wait_for_previous_kernel();
    epilogue.prefetch_before_mainloop(tile);
    mainloop.multiply(sums, tile);
    const int last_slot = mainloop.held_slot();
    // After the last tile nothing refills the stage, so the epilogue can borrow it though released.
    if (block.storage.layout().output_buffer.borrowed_tokens == 0 || is_last) {
      mainloop.release_held_stage();
    }
    if (block.grid.cluster.split_k > 1) {
      tile = reduce_across_splits<Config>(block, warp, tile, sums);
    }
    epilogue.store(tile, sums, last_slot);
    __syncwarp();
  });
  tma::wait_for_store_reads<0>();  // Shared memory must outlive the stores that read it.
}

// The consumers' warps come first, then x's producer, then the weight's.
template <class Config, class WeightPath, class Scheduler, class Epilogue>
__global__ __maxnreg__(Config::kLaunchRegisters) void linear_kernel(
    const __grid_constant__ KernelParams<Config, WeightPath, Scheduler, Epilogue> params) {
  constexpr int kXWarp = Config::kConsumerThreads / kWarpThreads;
  constexpr int kFirstWeightWarp = kXWarp + 1;
  extern __shared__ __align__(kSwizzleAlignmentBytes) unsigned char shared[];
  const int warp = warp_uniform(threadIdx.x / kWarpThreads);
  const Block block{params.grid, {shared, params.storage}};
  const Scheduler scheduler(block, params.scheduler);
  const Epilogue epilogue(block, params.epilogue, params.epilogue_maps, warp);
  WeightPath weights(block, params.weights, params.weight_maps);
  const ClusterShape shape = block.grid.cluster;

  if (warp == kXWarp) {
    const WorkTile tile = scheduler.first_tile();
    if (tile.features > 0 && tile.tokens > 0 && elect_one_lane()) {
      weights.prefetch_descriptors(tile);
      tma::prefetch_descriptor(params.x_maps.choose(tile.tokens < block.grid.tile.tokens));
    }
  } else if (warp == kFirstWeightWarp) {
    weights.prefetch_to_l2(scheduler.first_tile());
  } else if (warp == 0 && elect_one_lane()) {
    block.storage.stage_barriers().initialize(params.storage.ring.stages,
                                              /*full_arrivals=*/1 + weights.arrivals(),
                                              /*empty_arrivals=*/kXWarp * shape.multicast_blocks());
    mbarrier::initialize(block.storage.partials_barrier(), 1);
    mbarrier::publish_initialization();
  }
  __syncthreads();
  if (shape.blocks() > 1) cluster::sync();

  if (warp >= kXWarp) {
    if constexpr (Config::kMovesRegisters) shrink_warpgroup_registers<Config::kProducerRegisters>();
    if (warp == kXWarp) {
      produce_x<Config>(block, params.x_maps, params.x, scheduler, epilogue);
    } else {
      weights.produce(scheduler, warp - kFirstWeightWarp);
    }
    if (shape.split_k > 1) wait_for_room_for_partials(block);
  } else {
    if constexpr (Config::kMovesRegisters) grow_warpgroup_registers<Config::kConsumerRegisters>();
    consume<Config>(block, warp, weights, scheduler, epilogue);
  }
}

}  // namespace torch_ops::sm90
