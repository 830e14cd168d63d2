// Keeps DRAM busy between two kernels: some blocks ask L2 for their inputs before they wait for the
// previous kernel. L2 is coherent, so that is safe even if that kernel is still writing them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/pack.cuh"
#include "torch_ops/runtime/context.h"

namespace torch_ops::blas1 {

inline constexpr int kLineBytes = 128;

// A tile is one pack for each of a block's threads. More in flight would only lengthen the tail.
template <int kThreads>
class Prefetchers {
 public:
  // Only the first wave's last blocks prefetch. Earlier ones arrive while the previous kernel
  // still needs all of DRAM, and would just delay it.
  Prefetchers(std::int64_t blocks, int inputs, cudaStream_t stream) {
    constexpr int kSmThreads = 2048;
    constexpr int kBytesPerSm = 48 << 10;
    const int sms = runtime::sm_count(stream);
    end_ = std::min<std::int64_t>(blocks, sms * kSmThreads / kThreads);
    begin_ = end_ - sms * kBytesPerSm / (inputs * kThreads * kPackBytes);
  }

  template <class T>
  __device__ __forceinline__ void prefetch(const T* data, const PackedRange& range,
                                           std::int64_t tile) const {
    const int block = blockIdx.x;
    const int pack = threadIdx.x * (kLineBytes / kPackBytes);
    if (block < begin_ || block >= end_ || pack >= kThreads) return;
    const std::int64_t element = range.origin + (tile * kThreads + pack) * device::kPackWidth<T>;
    if (element >= 0 && element < range.count) device::prefetch_to_l2(data + element);
  }

 private:
  int begin_;
  int end_;
};

}  // namespace torch_ops::blas1
