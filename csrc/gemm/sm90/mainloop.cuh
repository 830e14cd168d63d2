// A consumer's pass over K.
//
// Every output element is summed in one order, 16 products at a time with K ascending, whatever
// the tile. So without split-K a row's bits do not depend on the plan: batch invariance is this.
#pragma once

#include "gemm/sm90/block.cuh"
#include "torch_ops/device/tma.cuh"
#include "torch_ops/device/wgmma.cuh"

namespace torch_ops::sm90 {

template <class V>
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(const Block& block, int consumer)
      : block_(block),
        consumer_(consumer),
        boxes_(warp_uniform(block.boxes().count)),
        has_peer_(lane() < block.params.tiles.cluster.group_blocks()),
        peer_ring_(block.ring().in_block(block.group_rank() + (has_peer_ ? lane() : 0))) {}

  // The instruction is as wide as this tile's tokens: a ragged tile costs only what it holds, and
  // one kernel serves every tile width.
  template <int kFewest = 1, int kMost = V::kTokenGroups>
  __device__ __forceinline__ void multiply(Accumulator<V>& sums, int tokens) {
    if constexpr (kFewest == kMost) {
      multiply_at_width<kMost * kTokenGroup>(sums);
    } else if (constexpr int kMiddle = (kFewest + kMost) / 2; tokens <= kMiddle * kTokenGroup) {
      multiply<kFewest, kMiddle>(sums, tokens);
    } else {
      multiply<kMiddle + 1, kMost>(sums, tokens);
    }
  }

  // The slot read last is still held after multiply(). Unless it is released here, the epilogue may
  // use it, and it goes back early in the next tile.
  __device__ __forceinline__ int last_slot() const { return held_slot_; }

  __device__ __forceinline__ void release_last_slot() {
    if (held_slot_ >= 0) release(held_slot_);
    held_slot_ = -1;
  }

 private:
  template <int kWidth>
  __device__ __forceinline__ void multiply_at_width(Accumulator<V>& sums) {
    const SharedLayout& layout = block_.params.shared;
    int box = 0;
#pragma unroll 1
    do {
      block_.ring().wait_until_full(cursor_);
      // wgmma reads through TMA's proxy, which does not see what threads copied without a fence.
      if (block_.copies_weight<V>()) tma::publish_shared_writes();
      wgmma::Descriptor pair(block_.stage(cursor_.slot));
      const int stop = min(box + layout.stage_boxes, boxes_);
#pragma unroll 1
      do {
        multiply_box<kWidth>(sums, pair, box > 0);
        pair = pair.plus_bytes(layout.box_pair_bytes);
        if (held_slot_ >= 0) {
          // One group stays in flight, so only the previous slot is known to have been read.
          wgmma::wait<1>();
          // A slot that the epilogue borrowed is the source of its last commit but one.
          if (box == 0) tma::wait_for_store_reads<1>();
          release(held_slot_);
          held_slot_ = -1;
        }
      } while (++box < stop);
      held_slot_ = cursor_.slot;
      cursor_.advance(layout.stages);
    } while (box < boxes_);
    wgmma::wait<0>();
#pragma unroll
    for (auto& slab : sums) wgmma::order_reads<kWidth>(slab);
  }

  // A slab that is not full also multiplies whatever lies behind it; those sums are never stored.
  template <int kWidth>
  __device__ __forceinline__ void multiply_box(Accumulator<V>& sums, wgmma::Descriptor pair,
                                               bool accumulate) const {
    constexpr int kSlabBytes = kSlabRows * kBoxRowBytes;
    constexpr int kStepBytes = 32;
    static_assert(V::kSlabs <= 2);
    const wgmma::Descriptor weight = pair.plus_bytes(consumer_ * V::kOutputSlabs * kSlabBytes);
    const int slab_to_slab = V::kIsGated ? block_.partner_offset() : kSlabBytes;
    const wgmma::Descriptor slabs[] = {weight, weight.plus_bytes(slab_to_slab)};
    const wgmma::Descriptor x = pair.plus_bytes(block_.params.shared.x_offset);
    wgmma::begin_group();
#pragma unroll
    for (int step = 0; step < kBoxRowBytes; step += kStepBytes) {
#pragma unroll
      for (int slab = 0; slab < V::kSlabs; ++slab) {
        wgmma::multiply<typename V::Element, kWidth>(sums[slab], slabs[slab].plus_bytes(step),
                                                     x.plus_bytes(step), accumulate || step > 0);
      }
    }
    wgmma::commit_group();
  }

  // Each warp tells every producer of its group, one lane for each.
  __device__ __forceinline__ void release(int slot) const {
    peer_ring_.release_if(has_peer_, slot);
  }

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpThreads; }

  const Block& block_;
  int consumer_;
  int boxes_;
  bool has_peer_;
  BarrierRing peer_ring_;
  RingCursor cursor_;
  int held_slot_ = -1;
};

}  // namespace torch_ops::sm90
