// A producer warp's walk through the ring, and the loads that TMA makes for it.
#pragma once

#include "gemm/sm90/block.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/tma.cuh"

namespace torch_ops::sm90 {

// The whole warp runs it, which keeps the loop in uniform registers.
class Producer {
 public:
  __device__ __forceinline__ explicit Producer(const Block& block)
      : storage_(block.storage),
        first_k_(warp_uniform(block.k_range.first)),
        end_k_(warp_uniform(first_k_ + block.k_range.count)) {}

  // Calls fill(the range of K) for each stage of one tile. That stage is then the current one.
  // `fill` has to wait for the previous kernel before it reads global memory.
  template <class Fill>
  __device__ __forceinline__ void for_each_stage(Fill fill) {
    const RingLayout& ring = storage_.layout().ring;
#pragma unroll 1
    for (int k = first_k_; k < end_k_; k += ring.k_tiles_per_stage) {
      fill(KRange{k, min(ring.k_tiles_per_stage, end_k_ - k)});
      __syncwarp();
      cursor_.advance(ring.stages);
    }
  }

  __device__ __forceinline__ int first_k() const { return first_k_; }
  __device__ __forceinline__ int slot() const { return cursor_.slot; }
  __device__ __forceinline__ KTile stage() const { return storage_.stage(slot()); }
  __device__ __forceinline__ SharedAddress full_barrier() const {
    return storage_.stage_barriers().full(slot());
  }
  __device__ __forceinline__ void wait_until_empty() const {
    storage_.stage_barriers().wait_until_empty(cursor_);
  }

  // Until the consumers of every block that shares these stages have released them all.
  __device__ __forceinline__ void drain() {
    const int stages = storage_.layout().ring.stages;
#pragma unroll 1
    for (int slot = 0; slot < stages; ++slot, cursor_.advance(stages)) wait_until_empty();
  }

 private:
  const SharedStorage& storage_;
  int first_k_;
  int end_k_;
  RingCursor cursor_;
};

// With kMulticast, this block and its peer need the same operand, and take turns to load a k-tile
// for both. Each still expects all the bytes on its own barrier.
template <bool kMulticast>
class TmaProducer : public Producer {
 public:
  __device__ __forceinline__ TmaProducer(const Block& block, int peer_bit, bool evict_first)
      : Producer(block),
        policy_(cache_policy(evict_first)),
        both_blocks_((1 << cluster::rank()) | (1 << (cluster::rank() ^ peer_bit))),
        turn_((cluster::rank() & peer_bit) != 0) {}

  // Fills one tile's stages, arriving once on each. load(k_tile, k, copy) loads the k-th k-tile:
  // its calls of copy(to, map, coordinates...) move `k_tile_bytes` in all, which may be 0.
  template <class Load>
  __device__ __forceinline__ void load_tile(int k_tile_bytes, Load load) {
    for_each_stage([&](KRange range) {
      const int count = k_tile_bytes == 0 ? 0 : range.count;
      const KTile first = stage();
      fill_stage(range, count * k_tile_bytes, [&](auto copy) {
#pragma unroll 1
        for (int i = kMulticast ? (range.first ^ turn_) & 1 : 0; i < count;
             i += kMulticast ? 2 : 1) {
          load(first + i, range.first + i, copy);
        }
      });
    });
  }

  // The same where load(stage, its first k-tile, copy) loads a whole stage. Peers take turns by the
  // stage.
  template <class Load>
  __device__ __forceinline__ void load_tile_by_stages(int stage_bytes, Load load) {
    for_each_stage([&](KRange range) {
      fill_stage(range, stage_bytes, [&](auto copy) {
        if (stage_bytes > 0 && (!kMulticast || slot() % 2 == turn_))
          load(stage().start(), range.first, copy);
      });
    });
  }

 private:
  template <class Issue>
  __device__ __forceinline__ void fill_stage(KRange range, int bytes, Issue issue) const {
    const SharedAddress barrier = full_barrier();
    wait_until_empty();
    if (elect_one_lane()) {
      mbarrier::arrive_expecting_bytes(barrier, bytes);
      // As late as can be: all that comes before it overlaps the previous kernel.
      if (range.first == first_k()) wait_for_previous_kernel();
      issue([&](SharedAddress to, const CUtensorMap& map, auto... coordinates) {
        if constexpr (kMulticast) {
          tma::multicast(to, map, coordinates..., barrier, policy_, both_blocks_);
        } else {
          tma::load(to, map, coordinates..., barrier, policy_);
        }
      });
    }
  }

  CachePolicy policy_;
  std::uint16_t both_blocks_;
  int turn_;
};

// Puts the fields that a weight's loads depend on in uniform registers, where TMA takes them from.
template <class Scheduler>
__device__ __forceinline__ void make_features_uniform(WorkTile& tile) {
  tile.first_feature = warp_uniform(tile.first_feature);
  tile.features = warp_uniform(tile.features);
  if constexpr (Scheduler::kOutputs > 1) tile.layer = warp_uniform(tile.layer);
}

// Calls produce(a TmaProducer). `peer_bit` is the Block's for this operand.
template <class Produce>
__device__ __forceinline__ void with_tma_producer(const Block& block, int peer_bit,
                                                  bool evict_first, Produce produce) {
  if (peer_bit != 0) {
    produce(TmaProducer<true>(block, peer_bit, evict_first));
  } else {
    produce(TmaProducer<false>(block, 0, evict_first));
  }
}

}  // namespace torch_ops::sm90
