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
//   kTerms                        the most products, each with an x of its own, that a tile sums
//   static Params describe(launch)
//   Scheduler(block, params)
//   first_tile()
//   for_each_tile(visit)          calls visit(tile, is_last)
//   term_at(k)                    which of those products a tile's k-th k-tile belongs to
// grouped_kernel.cuh asks more of the scheduler that reads its groups from the device.
//
// A WeightPath<Config, Scheduler> takes weights from global memory to the tensor cores. Its room in
// a stage follows from the WeightFormat: see storage_layout.h.
//   static describe(launch, params, maps)
//   WeightPath(block, params, maps)
//   arrivals()                    how many arrivals it makes on each full barrier
//   prefetch_descriptors(tile)    one lane
//   prefetch_to_l2(tile)          one warp
//   produce(scheduler, warp)      fills the stages (see Producer). By its last load it calls
//                                 let_next_kernel_start(). It runs on one warp, or on three if the
//                                 row has copiers at work or moves registers.
//   with_multiplier(tile, consumer, run)      consumers: calls run(a multiplier for that tile)
//
// A multiplier whose products stay in flight from one stage to the next has:
//   acquire_stage()               called when a stage is full
//   issue_k_tile<kTokens>(sums, k_tile, k)
//                                 commits the block's k-th k-tile as one wgmma group, which
//                                 overwrites the sums if k is 0
// and, if it sums K in segments, within each of which k then counts:
//   segments()                    how many
//   close_segment<kTokens>(sums)  after each, with nothing in flight
// One that works on registers between its products has instead:
//   multiply_stage<kTokens>(sums, k_tile, first, end)
//                                 adds those k-tiles to the sums, and leaves nothing in flight
// Both have:
//   finish(sums)                  after the last stage, and before split-K adds up
//
// An Epilogue<Config, Scheduler> takes the sums to memory.
//   static describe(launch, params, maps)
//   Epilogue(block, params, maps, warp)
//   prefetch_before_mainloop(tile)    consumers
//   prefetch_after_loads(tile)        x's producer; grouped_kernel.cuh does not call it
//   store(tile, sums, last_slot)      consumers; it may borrow that stage (see OutputBufferLayout)
#pragma once

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/config.cuh"
#include "gemm/sm90/launch.h"

namespace torch_ops::sm90 {

// A k-tile's place among the products that a tile sums.
struct Term {
  int index;
  int k;  // In k-tiles, within that product.
};

template <SchedulerKind>
struct SchedulerOf;

template <WeightPathKind>
struct WeightPathOf;

template <EpilogueKind>
struct EpilogueOf;

}  // namespace torch_ops::sm90
