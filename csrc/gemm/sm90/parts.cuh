// What the kernel asks of its replaceable parts. A part is one file, which ends by naming itself as
// the type of its kind in kKernels.
//
// Each part has `Params`, its kernel arguments, and fills them in from the Launch on the host.
// Tensor maps go apart, in `Maps`, so that all Params share a few lines of the constant cache.
//
// Constructors, first_tile(), prefetch_descriptors() and prefetch_to_l2() run while the previous
// kernel may still be writing, so they must not read global memory.
//
// A Scheduler says which tiles a block computes. Producers and consumers all walk them through it.
//   kOutputs                      the most outputs that the tiles can belong to
//   static Params describe(launch)
//   Scheduler(block, params)
//   first_tile()
//   for_each_tile(visit)          calls visit(tile, is_last)
//
// A WeightPath<Config, Scheduler> takes weights from global memory to the tensor cores. In each
// k-tile it owns `weight_bytes` for each weight, which the host derives from the WeightFormat.
//   static describe(launch, params, maps)
//   WeightPath(block, params, maps)
//   arrivals()                    how many arrivals it makes on each full barrier
//   prefetch_descriptors(tile)    one lane
//   prefetch_to_l2(tile)          one warp
//   produce(scheduler, warp)      fills the stages (see Producer). After its last load it calls
//                                 let_next_kernel_start(). It runs on one warp, or on three if the
//                                 row has copiers at work or moves registers.
//   begin(tile, consumer)         consumers, before a tile's first stage: the time to load scales
//   acquire_stage()               consumers, when a stage is full
//   multiply<kTokens>(sums, k_tile, consumer, k)
//                                 consumers: issues the products of the block's k-th k-tile, which
//                                 overwrite the sums if k is 0, and commits one or more groups
//   finish(sums, tile, consumer)  consumers, when all their groups have completed, and before
//                                 split-K adds up. All kMmaTiles hold sums, an up weight's too.
//
// The last group of multiply() is still in flight at its next call. A path that gives wgmma its
// weights in registers must leave those alone until then, and ptxas does not warn. So commit each
// half of a k-tile from registers of its own, and follow each commit with wgmma::wait<1>().
//
// An Epilogue<Config, Scheduler> takes the sums to memory.
//   static describe(launch, params, maps)
//   Epilogue(block, params, maps, warp)
//   prefetch_before_mainloop(tile)    consumers
//   prefetch_after_loads(tile)        x's producer
//   store(tile, sums, last_slot)      consumers; it may borrow that stage (see OutputBufferLayout)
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
