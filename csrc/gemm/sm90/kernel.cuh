// out = epilogue(x @ weight.T) on Hopper, from one token to any number.
//
//   producers --TMA--> [ ring of stages ] --wgmma--> consumers --(split-K)--> epilogue
//
// The weight takes wgmma's fixed side of 64 and the tokens its free side, so a batch of 8 costs
// the tensor cores a batch of 8. parts.cuh says what each template argument provides.
#pragma once

#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/parts.cuh"
#include "gemm/sm90/split_k.cuh"
#include "gemm/sm90/x_producer.cuh"

namespace torch_ops::sm90 {

// The scalars come before the tensor maps, so that they span few lines of the constant cache.
template <class Config, class WeightPath, class Scheduler, class Epilogue>
struct KernelParams {
  TileGrid grid;
  StorageLayout storage;
  XParams x;
  typename Scheduler::Params scheduler;
  typename Epilogue::Params epilogue;
  typename WeightPath::Params weights;

  OperandMaps x_maps[Scheduler::kTerms];
  typename WeightPath::Maps weight_maps;
  typename Epilogue::Maps epilogue_maps;

  static KernelParams of(Launch& launch) {
    KernelParams params{launch.shape.grid,
                        launch.shape.storage,
                        {launch.evicts_x_first(), launch.shape.loads_x_by_stage},
                        Scheduler::describe(launch)};
    Epilogue::describe(launch, params.epilogue, params.epilogue_maps);
    WeightPath::describe(launch, params.weights, params.weight_maps);
    for (std::size_t term = 0; term < launch.group.terms().size(); ++term) {
      params.x_maps[term] = launch.map_x(term);
    }
    return params;
  }
};

// Called by one thread. A stage is empty once every warp that reads it has arrived, in all the
// blocks that fill it.
template <class Config>
__device__ __forceinline__ void initialize_barriers(const Block& block, int full_arrivals) {
  const int readers = Config::kTeamWarps * block.grid.cluster.multicast_blocks();
  block.storage.stage_barriers().initialize(block.storage.layout().ring.stages, full_arrivals,
                                            readers);
  mbarrier::initialize(block.storage.partials_barrier(), 1);
  mbarrier::publish_initialization();
}

// A consumer warp's loop over its team's tiles. `warp` counts within the team.
template <class Config, class WeightPath, class Scheduler, class Epilogue>
__device__ __forceinline__ void consume(const Block& block, int warp, WeightPath& weights,
                                        const Scheduler& scheduler, const Epilogue& epilogue) {
  Mainloop<Config, WeightPath> mainloop(block, weights, Config::consumer_of(warp));
  typename Config::Accumulators sums;
  int turn = 0;
  // Without the attribute, nvcc makes this lambda a call and spills the accumulators.
  scheduler.for_each_tile([&](WorkTile tile, bool is_last) __attribute__((always_inline)) {
    if (turn++ % Config::kTeams != block.team) return mainloop.skip_tile();
    wait_for_previous_kernel();
    epilogue.prefetch_before_mainloop(tile);
    if (Config::kIsPingPong && turn > 1) wait_for_turn(block.team);
    mainloop.multiply(sums, tile, is_last);
    const int last_slot = mainloop.held_slot();
    // After the last tile nothing refills the stage, so the epilogue can borrow it though released.
    if (block.storage.layout().output_buffer.borrowed_tokens == 0 || is_last) {
      mainloop.release_held_stage();
    }
    if (Config::kCanSplitK && block.grid.cluster.split_k > 1) {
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
  constexpr int kXWarp = Config::kConsumerWarps;
  constexpr int kFirstWeightWarp = kXWarp + 1;
  extern __shared__ __align__(kSwizzleAlignmentBytes) unsigned char shared[];
  const auto [warp, team, team_warp] = Config::own_warp();
  const Block block{params.grid, {shared, params.storage}, team};
  const Scheduler scheduler(block, params.scheduler);
  const Epilogue epilogue(block, params.epilogue, params.epilogue_maps, team_warp);
  WeightPath weights(block, params.weights, params.weight_maps);
  const ClusterShape shape = block.grid.cluster;

  if (warp == kXWarp) {
    const WorkTile tile = scheduler.first_tile();
    if (tile.features > 0 && tile.tokens > 0 && elect_one_lane()) {
      weights.prefetch_descriptors(tile);
      tma::prefetch_descriptor(params.x_maps[0].choose(tile.tokens < block.grid.tile.tokens));
    }
  } else if (warp == kFirstWeightWarp) {
    weights.prefetch_to_l2(scheduler.first_tile());
  } else if (warp == 0 && elect_one_lane()) {
    initialize_barriers<Config>(block, 1 + weights.arrivals());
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
    consume<Config>(block, team_warp, weights, scheduler, epilogue);
  }
}

}  // namespace torch_ops::sm90
