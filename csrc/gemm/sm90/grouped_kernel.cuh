// kernel.cuh's kernel for a stack of weights. It has the same parts and the same consumers, but
// first has to learn its groups, and gathers x.
#pragma once

#include "gemm/sm90/epilogues/outputs.cuh"
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/x_gatherer.cuh"

namespace torch_ops::sm90 {

template <class Config, class WeightPath, class Scheduler, class Epilogue>
struct GroupedParams {
  TileGrid grid;
  StorageLayout storage;
  GatheredX x;
  typename Scheduler::Params scheduler;
  typename Epilogue::Params epilogue;
  typename WeightPath::Params weights;

  typename WeightPath::Maps weight_maps;
  typename Epilogue::Maps epilogue_maps;

  static GroupedParams of(Launch& launch) {
    GroupedParams params{launch.shape.grid, launch.shape.storage, GatheredX::of(launch),
                         Scheduler::describe(launch)};
    Epilogue::describe(launch, params.epilogue, params.epilogue_maps);
    WeightPath::describe(launch, params.weights, params.weight_maps);
    return params;
  }
};

// Zeroes the output's rows behind the last group. All threads of the grid take part.
template <class Element>
__device__ __forceinline__ void zero_rows(GlobalMatrix<void> out, int first_row, Extent problem) {
#pragma unroll 1
  for (std::int64_t row = std::int64_t{first_row} + blockIdx.x; row < problem.tokens;
       row += gridDim.x) {
    wait_for_previous_kernel();
    Element* features = static_cast<Element*>(out.data) + row * out.stride;
#pragma unroll 1
    for (int feature = threadIdx.x; feature < problem.features; feature += blockDim.x) {
      features[feature] = Element{};
    }
  }
  __syncwarp();
}

// The consumers' warps come first, then the weight's producer, then the warps that gather x.
template <class Config, class WeightPath, class Scheduler, class Epilogue>
__global__ __maxnreg__(Config::kLaunchRegisters) void grouped_kernel(
    const __grid_constant__ GroupedParams<Config, WeightPath, Scheduler, Epilogue> params) {
  constexpr int kWeightWarp = Config::kConsumerWarps;
  extern __shared__ __align__(kSwizzleAlignmentBytes) unsigned char shared[];
  const auto [warp, team, team_warp] = Config::own_warp();
  const Block block{params.grid, {shared, params.storage}, team};
  const Scheduler scheduler(block, params.scheduler);
  const Epilogue epilogue(block, params.epilogue, params.epilogue_maps, team_warp);
  WeightPath weights(block, params.weights, params.weight_maps);
  const Routing& routing = params.scheduler.routing;

  if (warp == kWeightWarp) {
    if (elect_one_lane()) weights.prefetch_descriptors({.features = block.grid.tile.features});
    __syncwarp();
    if (!routing.is_settled) wait_for_previous_kernel();
    scheduler.fill_table();
    if (scheduler.has_tiles()) weights.prefetch_to_l2(scheduler.first_tile());
  } else if (warp == 0 && elect_one_lane()) {
    initialize_barriers<Config>(block, Config::kGatherWarps * kWarpThreads + weights.arrivals());
  }
  __syncthreads();
  if (routing.zeroes_unclaimed_rows) {
    zero_rows<typename Config::Element>(params.epilogue.output.layers[0], scheduler.claimed_rows(),
                                        block.grid.problem);
  }
  // The grid is sized for the worst routing, so a block may have no tile. It still waits, since the
  // next kernel takes this one's end to mean that the previous one has ended too.
  if (!scheduler.has_tiles()) return wait_for_previous_kernel();
  if (block.grid.cluster.blocks() > 1) cluster::sync();

  if (warp >= kWeightWarp) {
    if constexpr (Config::kMovesRegisters) shrink_warpgroup_registers<Config::kProducerRegisters>();
    if (warp == kWeightWarp) {
      weights.produce(scheduler, 0);
    } else {
      gather_x<Config>(block, params.x, scheduler, warp - kWeightWarp - 1);
    }
    if (block.grid.cluster.split_k > 1) wait_for_room_for_partials(block);
  } else {
    if constexpr (Config::kMovesRegisters) grow_warpgroup_registers<Config::kConsumerRegisters>();
    consume<Config>(block, team_warp, weights, scheduler, epilogue);
  }
}

}  // namespace torch_ops::sm90
