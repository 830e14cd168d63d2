// What the level-1 kernels share: a block's tile of packs, and its start beside the previous
// kernel.
#pragma once

#include <algorithm>
#include <cstdint>

#include "torch_ops/device/element_type.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/pack.cuh"
#include "torch_ops/runtime/context.h"

namespace torch_ops::blas1 {

using namespace device;

inline constexpr int kLineBytes = 128;

template <int kThreadCount, int kPackCount>
struct TileShape {
  static constexpr int kThreads = kThreadCount;
  static constexpr int kThreadPacks = kPackCount;  // All loaded before the first is used.
  static constexpr int kPacks = kThreads * kThreadPacks;

  // The number of this thread's i-th pack in a tile. A warp's packs are adjacent.
  static __device__ __forceinline__ std::int64_t pack(std::int64_t tile, int i) {
    return tile * kPacks + i * kThreads + threadIdx.x;
  }

  // How many blocks prefetch their tile: enough to keep DRAM busy between two kernels.
  static int prefetching_blocks(int inputs, cudaStream_t stream) {
    const int kBytesPerSm = 32 << 10;
    return runtime::sm_count(stream) * kBytesPerSm / (inputs * kPacks * kPackBytes);
  }

  // One thread for each line. L2 is coherent, so this is safe while the previous kernel writes.
  template <class T>
  static __device__ __forceinline__ void prefetch(const T* data, const PackedRange& range,
                                                  std::int64_t tile) {
    constexpr int kLinePacks = kLineBytes / kPackBytes;
    static_assert(kThreadPacks <= kLinePacks);
    const int pack = threadIdx.x * kLinePacks;
    const std::int64_t element = range.origin + (tile * kPacks + pack) * kPackWidth<T>;
    if (pack < kPacks && element >= 0 && element < range.count) prefetch_to_l2(data + element);
  }
};

inline bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kPackBytes == 0;
}

}  // namespace torch_ops::blas1
