// What the kernel asks of its replaceable parts. A part is one file, which ends by naming itself as
// the type of its kind in kKernels.
//
// Each part has `Params`, its kernel arguments, and fills them in from the Launch on the host.
// Tensor maps go apart, in `Maps`, so that all Params share a few lines of the constant cache.
//
// A Scheduler says which tiles a block computes. Producers and consumers all walk them through it.
//   kLayers                       the most layers that a tile can belong to
//   static Params describe(launch)
//   Scheduler(block, params)
//   first_tile()
//   for_each_tile(visit)          calls visit(tile, is_last)
//
// A WeightPath<Config, Scheduler> takes weights from global memory to the tensor cores. In each
// k-tile it owns `weight_bytes` for each weight, which the host derives from the WeightFormat.
//   static describe(launch, params, maps)
//   WeightPath(block, params, maps)
//   arrivals()                    that it makes on a stage's full barrier
//   prefetch_descriptors(tile)    one lane, before the previous kernel has ended
//   prefetch_to_l2(tile)          one warp, likewise
//   produce(scheduler, warp)      each warp after x's: fills the stages (see Producer), and calls
//                                 let_next_kernel_start() after its last load
//   acquire_stage()               consumers, when a stage is full
//   multiply<kTokens>(sums, k_tile, consumer, k)
//                                 consumers: commits one wgmma group for the block's k-th k-tile,
//                                 which overwrites the sums if k is 0
//   finish(sums, tile, consumer)  consumers, when all their groups have completed
//
// An Epilogue<Config, Scheduler> takes the sums to memory.
//   static describe(launch, params, maps)
//   Epilogue(block, params, maps, warp)
//   prefetch_before_mainloop(tile)    consumers
//   prefetch_after_loads(tile)        x's producer
//   store(tile, sums, last_slot)      consumers; it may borrow that stage (see StagingLayout)
#pragma once

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/config.cuh"
#include "gemm/sm90/launch.h"

namespace torch_ops::sm90 {

template <SchedulerKind>
struct SchedulerOf;

template <WeightPathKind>
struct WeightPathOf;

template <EpilogueKind>
struct EpilogueOf;

}  // namespace torch_ops::sm90
