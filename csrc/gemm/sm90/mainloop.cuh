// A consumer's pass over K.
//
// Every output element is summed in one order, an instruction at a time with K ascending, whatever
// the tile. So a token's bits depend only on where K is cut, which segments.h fixes for batch
// invariance.
#pragma once

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/config.cuh"
#include "gemm/sm90/ping_pong.cuh"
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
        team_(block.team),
        k_tiles_(warp_uniform(block.k_range.count)),
        has_peer_(lane() < block.grid.cluster.multicast_blocks()),
        peer_barriers_(storage_.stage_barriers().in_block(block.first_multicast_rank() +
                                                          (has_peer_ ? lane() : 0))) {}

  // Returns with the last stage unreleased. Either the caller releases it, or the epilogue borrows
  // it and the next tile releases it once it is under way.
  __device__ __forceinline__ void multiply(Accumulators& sums, WorkTile tile, bool is_last) {
    is_last_tile_ = is_last;
    weights_.with_multiplier(tile, consumer_, [&](auto multiplier) __attribute__((always_inline)) {
      find_width(multiplier, sums, tile.tokens);
      multiplier.finish(sums);
    });
  }

  // Passes over the stages of the other team's tile.
  __device__ __forceinline__ void skip_tile() {
    const RingLayout& ring = storage_.layout().ring;
    cursor_.skip(ceil_div(k_tiles_, ring.k_tiles_per_stage), ring.stages);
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
    constexpr MmaWidths kWidths = Config::kWidths;
    constexpr int kMiddle = kWidths.for_tokens((kLeast + kMost) / 2 / kWidths.step * kWidths.step);
    if constexpr (kLeast == kMost) {
      multiply_at_width<kMost>(multiplier, sums);
    } else if (tokens <= kMiddle) {
      find_width<kLeast, kMiddle>(multiplier, sums, tokens);
    } else {
      find_width<kWidths.for_tokens(kMiddle + 1), kMost>(multiplier, sums, tokens);
    }
  }

  template <int kTokens>
  __device__ __forceinline__ void multiply_at_width(auto& multiplier, Accumulators& sums) {
    if constexpr (requires { multiplier.segments(); }) {
      issue_segments<kTokens>(multiplier, sums);
    } else if constexpr (requires {
                           multiplier.template issue_k_tile<kTokens>(sums, storage_.stage(0), 0);
                         }) {
      issue_k_tiles<kTokens>(multiplier, sums);
    } else {
      complete_stages<kTokens>(multiplier, sums);
    }
#pragma unroll
    for (auto& mma_tile : sums) wgmma::order_reads<kTokens>(mma_tile);
  }

  // The tensor cores never drain, so a stage is released only once the next one has begun.
  template <int kTokens>
  __device__ __forceinline__ void issue_k_tiles(auto& multiplier, Accumulators& sums) {
    const RingLayout& ring = storage_.layout().ring;
    int k = 0;
#pragma unroll 1
    do {
      wait_until_full<kTokens>();
      multiplier.acquire_stage();
      KTile k_tile = storage_.stage(cursor_.slot);
      const int end = min(k + ring.k_tiles_per_stage, k_tiles_);
      // The other team gets ready while this stage is multiplied.
      if (Config::kIsPingPong && end == k_tiles_ && !is_last_tile_) pass_turn(team_);
#pragma unroll 1
      do {
        multiplier.template issue_k_tile<kTokens>(sums, k_tile, k);
        k_tile.advance();
        release_older_stage(k);
      } while (++k < end);
      held_slot_ = cursor_.slot;
      cursor_.advance(ring.stages);
    } while (k < k_tiles_);
    wgmma::wait<0>();
  }

  // Like issue_k_tiles, but the tensor cores drain after each segment, which may end within a
  // stage.
  template <int kTokens>
  __device__ __forceinline__ void issue_segments(auto& multiplier, Accumulators& sums) {
    const RingLayout& ring = storage_.layout().ring;
    int k = 0;
    int within_stage = 0;
    int segment = 0;
#pragma unroll 1
    do {
      const int first = k;
      const int end = warp_uniform(k_tiles_ * ++segment / multiplier.segments());
#pragma unroll 1
      do {
        if (within_stage == 0) wait_until_full<kTokens>();
        multiplier.template issue_k_tile<kTokens>(sums, storage_.stage(cursor_.slot) + within_stage,
                                                  k - first);
        release_older_stage(k);
        if (++within_stage == ring.k_tiles_per_stage || k + 1 == k_tiles_) {
          within_stage = 0;
          held_slot_ = cursor_.slot;
          cursor_.advance(ring.stages);
        }
      } while (++k < end);
      wgmma::wait<0>();
      multiplier.template close_segment<kTokens>(sums);
    } while (k < k_tiles_);
  }

  // Releases the stage that is still held, if any. The k-th k-tile's wgmma group has just been
  // issued and may stay in flight, but all older ones have to complete.
  __device__ __forceinline__ void release_older_stage(int k) {
    if (held_slot_ < 0) return;
    wgmma::wait<1>();
    if (!Config::kIsPingPong && k == 0) wait_for_borrowed_stage();
    release_held_stage();
  }

  // For a multiplier that leaves nothing in flight, so that each stage but the last is released at
  // once.
  template <int kTokens>
  __device__ __forceinline__ void complete_stages(auto& multiplier, Accumulators& sums) {
    const RingLayout& ring = storage_.layout().ring;
    // The zeros are hidden from the compiler, or it would peel the loop's first pass.
#pragma unroll
    for (auto& mma_tile : sums) {
#pragma unroll
      for (float& sum : mma_tile) sum = opaque(0);
    }
    int k = 0;
    int slot;
#pragma unroll 1
    do {
      slot = cursor_.slot;
      const int end = min(k + ring.k_tiles_per_stage, k_tiles_);
      wait_until_full<kTokens>();
      multiplier.template multiply_stage<kTokens>(sums, storage_.stage(slot), k, end);
      k = end;
      peer_barriers_.release_if(has_peer_ && k < k_tiles_, slot);
      cursor_.advance(ring.stages);
      if (__builtin_expect(held_slot_ >= 0, 0)) {
        wait_for_borrowed_stage();
        release_held_stage();
      }
    } while (k < k_tiles_);
    held_slot_ = slot;
  }

  // wgmma reads through the async proxy, which sees a gathered x only after a fence.
  template <int kTokens>
  __device__ __forceinline__ void wait_until_full() const {
    storage_.stage_barriers().wait_until_full(cursor_);
    if constexpr (Config::kIsGrouped && Config::uses_wgmma(kTokens)) tma::publish_shared_writes();
  }

  // The held stage may contain the previous tile's output, which the TMA store before the latest
  // one still reads.
  static __device__ __forceinline__ void wait_for_borrowed_stage() {
    tma::wait_for_store_reads<1>();
  }

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpThreads; }

  const SharedStorage& storage_;
  WeightPath& weights_;
  int consumer_;
  int team_;
  int k_tiles_;
  bool has_peer_;
  BarrierRing peer_barriers_;
  RingCursor cursor_;
  int held_slot_ = kNoSlot;
  bool is_last_tile_ = false;
};

}  // namespace torch_ops::sm90
