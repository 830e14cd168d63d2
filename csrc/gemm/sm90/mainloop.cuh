// A consumer's pass over K.
//
// Every output element is summed in one order, 16 products at a time with K ascending, whatever
// the tile. So without split-K a token's bits do not depend on the plan, which is all that batch
// invariance takes.
#pragma once

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/config.cuh"
#include "torch_ops/device/tma.cuh"

namespace torch_ops::sm90 {

template <class Config, class WeightPath>
class Mainloop {
  using Accumulators = typename Config::Accumulators;

 public:
  __device__ __forceinline__ Mainloop(const Block& block, WeightPath& weights, int consumer)
      : storage_(block.storage),
        weights_(weights),
        consumer_(consumer),
        k_tiles_(warp_uniform(block.k_range.count)),
        has_peer_(lane() < block.grid.cluster.multicast_blocks()),
        peer_barriers_(storage_.stage_barriers().in_block(block.first_multicast_rank() +
                                                          (has_peer_ ? lane() : 0))) {}

  // Returns with the last stage unreleased. Either the caller releases it, or the epilogue borrows
  // it and the next tile releases it after its first k-tile.
  __device__ __forceinline__ void multiply(Accumulators& sums, WorkTile tile) {
    weights_.with_multiplier(tile, consumer_, [&](auto multiplier) __attribute__((always_inline)) {
      find_width(multiplier, sums, tile.tokens);
      multiplier.finish(sums);
    });
  }

  __device__ __forceinline__ int held_slot() const { return held_slot_; }

  // Each warp tells every block that fills this stage, with one lane for each.
  __device__ __forceinline__ void release_held_stage() {
    peer_barriers_.release_if(has_peer_, held_slot_);
    held_slot_ = kNoSlot;
  }

 private:
  static constexpr int kNoSlot = -1;

  // A binary search for the wgmma that is as wide as the tile's tokens. A short last tile then
  // costs only what it holds, and one kernel serves every width.
  template <int kLeast = Config::kWidths.least, int kMost = Config::kFragments * kFragmentTokens>
  __device__ __forceinline__ void find_width(auto& multiplier, Accumulators& sums, int tokens) {
    constexpr int kStep = Config::kWidths.step;
    constexpr int kMiddle = kLeast + (kMost - kLeast) / kStep / 2 * kStep;
    if constexpr (kLeast == kMost) {
      multiply_at_width<kMost>(multiplier, sums);
    } else if (tokens <= kMiddle) {
      find_width<kLeast, kMiddle>(multiplier, sums, tokens);
    } else {
      find_width<kMiddle + kStep, kMost>(multiplier, sums, tokens);
    }
  }

  template <int kTokens>
  __device__ __forceinline__ void multiply_at_width(auto& multiplier, Accumulators& sums) {
    const RingLayout& ring = storage_.layout().ring;
    multiplier.template begin<kTokens>(sums);
    int k = 0;
#pragma unroll 1
    do {
      storage_.stage_barriers().wait_until_full(cursor_);
      const int end = min(k + ring.k_tiles_per_stage, k_tiles_);
      multiplier.template multiply_stage<kTokens>(
          sums, storage_.stage(cursor_.slot), k, end, [&](int multiplied_k) {
            if (held_slot_ < 0) return;
            // The newest wgmma group may stay in flight. The ones that read the held stage are older.
            wgmma::wait<1>();
            // If the previous tile's output borrowed that stage, the TMA store before the latest one
            // may still be reading it.
            if (multiplied_k == 0) tma::wait_for_store_reads<1>();
            release_held_stage();
          });
      k = end;
      held_slot_ = cursor_.slot;
      if (multiplier.kCompletesStages && k < k_tiles_) release_held_stage();
      cursor_.advance(ring.stages);
    } while (k < k_tiles_);
    wgmma::wait<0>();
#pragma unroll
    for (auto& mma_tile : sums) wgmma::order_reads<kTokens>(mma_tile);
  }

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpThreads; }

  const SharedStorage& storage_;
  WeightPath& weights_;
  int consumer_;
  int k_tiles_;
  bool has_peer_;
  BarrierRing peer_barriers_;
  RingCursor cursor_;
  int held_slot_ = kNoSlot;
};

}  // namespace torch_ops::sm90
