// What the roles of one block have in common.
#pragma once

#include "gemm/sm90/params.h"
#include "torch_ops/core/sm90_config.h"
#include "torch_ops/device/barrier_ring.cuh"
#include "torch_ops/device/cluster.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/shared_memory.cuh"

namespace torch_ops::sm90 {

using namespace device;

template <bool kWithSiblings, class ElementType, int kIndex>
struct Variant {
  using Element = ElementType;
  static constexpr int kConsumers = kKernelConfigs[kIndex].consumers;
  static constexpr int kSlabs = kKernelConfigs[kIndex].slabs;
  static constexpr bool kIsGated = kKernelConfigs[kIndex].gated;
  static constexpr int kWeights = kKernelConfigs[kIndex].weights();
  static constexpr bool kHasSiblings = kWithSiblings;
  static constexpr int kLayers = kHasSiblings ? kMaxLayers : kWeights;
  // Only a lone layer may have a residual or an fp32 output.
  static constexpr bool kIsLone = kLayers == 1;
  static constexpr int kOutputSlabs = kSlabs / kWeights;
  static constexpr int kTokenGroups = kKernelConfigs[kIndex].max_tokens / kTokenGroup;
  static constexpr int kLaunchRegisters = kKernelConfigs[kIndex].launch_registers();
  static constexpr int kConsumerRegisters = kKernelConfigs[kIndex].consumer_registers;
  static constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
};

// One consumer thread's share of a tile: four sums for each slab and token group (see wgmma.cuh).
template <class V>
using Accumulator = float[V::kSlabs][4 * V::kTokenGroups];

struct Block {
  const Settings& params;
  const Operand& x;
  const LayerMaps* layers;
  SharedAddress shared;
  bool has_siblings;  // Known to the compiler.

  __device__ __forceinline__ ClusterPlace place() const {
    return {params.tiles.cluster, cluster::rank()};
  }
  __device__ __forceinline__ Tile tile(int patch) const {
    return has_siblings ? params.tiles.tile(patch, place())
                        : params.tiles.tile_without_seams(patch, place());
  }
  __device__ __forceinline__ BoxRange boxes() const { return params.tiles.boxes(place()); }

  // Whether threads bring the weight. Producers that gave their registers away cannot.
  template <class V>
  __device__ __forceinline__ bool copies_weight() const {
    return V::kConsumerRegisters == 0 && params.weight_piece_bytes > 0;
  }

  // The first of the blocks that fill each other's rings.
  __device__ __forceinline__ int group_rank() const {
    return cluster::rank() & -params.tiles.cluster.group_blocks();
  }
  __device__ __forceinline__ BarrierRing ring() const {
    return BarrierRing(shared + params.shared.barrier_offset);
  }
  __device__ __forceinline__ SharedAddress inbox_barrier() const {
    return shared + params.shared.barrier_offset + kRingBarrierBytes;
  }
  __device__ __forceinline__ SharedAddress stage(int slot) const {
    return shared + slot * params.shared.stage_bytes;
  }
  // From a gate's box to its partner's.
  __device__ __forceinline__ int partner_offset() const {
    return params.tiles.tile_rows * kBoxRowBytes;
  }
};

// Within the tile. A gated consumer's slabs cover the same rows.
template <class V>
__device__ __forceinline__ int first_row_of_slab(int consumer, int slab) {
  return (consumer * V::kOutputSlabs + slab % V::kOutputSlabs) * kSlabRows;
}

// The part of a tile that one slab of one consumer holds.
template <class V>
__device__ __forceinline__ Tile slab_of(Tile tile, int consumer, int slab) {
  const int row = first_row_of_slab<V>(consumer, slab);
  return {tile.first_row + row, clipped_size(row, kSlabRows, tile.rows), tile.first_token,
          tile.tokens, tile.layer};
}

__device__ __forceinline__ int consumer_thread() {
  return static_cast<unsigned>(thread_index_afresh()) % kWarpgroupThreads;
}

template <class V>
__device__ __forceinline__ void sync_all_consumers() {
  sync_threads(1, V::kConsumerThreads);
}

__device__ __forceinline__ void sync_consumer(int consumer) {
  sync_threads(2 + consumer, kWarpgroupThreads);
}

}  // namespace torch_ops::sm90
