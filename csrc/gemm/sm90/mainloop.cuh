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
    weights_.begin(tile, consumer_);
    find_width(sums, tile.tokens);
    weights_.finish(sums, tile, consumer_);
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
  template <int kFewest = 1, int kMost = Config::kFragments>
  __device__ __forceinline__ void find_width(Accumulators& sums, int tokens) {
    constexpr int kMiddle = (kFewest + kMost) / 2;
    if constexpr (kFewest == kMost) {
      multiply_at_width<kMost * kFragmentTokens>(sums);
    } else if (tokens <= kMiddle * kFragmentTokens) {
      find_width<kFewest, kMiddle>(sums, tokens);
    } else {
      find_width<kMiddle + 1, kMost>(sums, tokens);
    }
  }

  template <int kTokens>
  __device__ __forceinline__ void multiply_at_width(Accumulators& sums) {
    const RingLayout& ring = storage_.layout().ring;
    int k = 0;
#pragma unroll 1
    do {
      storage_.stage_barriers().wait_until_full(cursor_);
      weights_.acquire_stage();
      KTile k_tile = storage_.stage(cursor_.slot);
      const int end = min(k + ring.k_tiles_per_stage, k_tiles_);
#pragma unroll 1
      do {
        weights_.template multiply<kTokens>(sums, k_tile, consumer_, k);
        k_tile.advance();
        if (held_slot_ >= 0) {
          // The newest wgmma group stays in flight. The ones that read the held stage are older.
          wgmma::wait<1>();
          // If the previous tile's output borrowed that stage, the TMA store before the latest one
          // may still be reading it.
          if (k == 0) tma::wait_for_store_reads<1>();
          release_held_stage();
        }
      } while (++k < end);
      held_slot_ = cursor_.slot;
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
