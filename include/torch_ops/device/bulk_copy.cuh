// One batch of contiguous copies into shared memory, for a whole block. From Hopper on a warp hands
// each to the TMA unit. Before it all threads share them: by cp.async, or on Turing through
// registers.
#pragma once

#include <cstdint>

#include "torch_ops/device/cache_policy.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/mbarrier.cuh"
#include "torch_ops/device/shared_memory.cuh"

namespace torch_ops::device {

struct Copy {
  void* to;
  const void* from;
  int bytes;  // Like the addresses, a multiple of 16.
};

// The whole block makes every call, and has at least kCopies warps.
template <int kCopies>
class BulkCopies {
 public:
  // It touches no global memory.
  __device__ __forceinline__ explicit BulkCopies(std::uint64_t& barrier)
      : barrier_(shared_address(&barrier)), warp_(warp_uniform(threadIdx.x / 32)) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      mbarrier::initialize(barrier_, kCopies);
      mbarrier::publish_initialization();
    }
#endif
    __syncthreads();
  }

  // Once for each index. Only the warps that take part call describe(), which returns the Copy.
  template <class Describe>
  __device__ __forceinline__ void start([[maybe_unused]] int index,
                                        [[maybe_unused]] bool evict_first,
                                        Describe describe) const {
#if __CUDA_ARCH__ >= 900
    if (warp_ != index) return;
    const Copy copy = describe();
    __syncwarp();
    if (!elect_one_lane()) return;
    mbarrier::arrive_expecting_bytes(barrier_, copy.bytes);
    if (copy.bytes == 0) return;
    // Not .shared::cluster, which on sm_120 compiles to a call into the driver.
    asm volatile(
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(copy.to)),
        "l"(copy.from), "r"(copy.bytes), "r"(barrier_), "l"(cache_policy(evict_first))
        : "memory");
#else
    const Copy copy = describe();
    for (int at = 16 * threadIdx.x; at < copy.bytes; at += 16 * blockDim.x) {
      const SharedAddress to = shared_address(copy.to) + at;
      const void* from = static_cast<const char*>(copy.from) + at;
#if __CUDA_ARCH__ >= 800
      // Without a policy: ptxas 13.0 can encode cp.async with one as an illegal instruction.
      copy_async<16>(to, from);
#else
      shared_at<uint4>(to) = __ldcg(static_cast<const uint4*>(from));
#endif
    }
#endif
  }

  __device__ __forceinline__ void wait() const {
#if __CUDA_ARCH__ >= 900
    __syncwarp();
    mbarrier::wait(barrier_, 0);
#elif __CUDA_ARCH__ >= 800
    wait_for_async_copies();
    __syncthreads();
#else
    __syncthreads();
#endif
  }

 private:
  SharedAddress barrier_;
  int warp_;
};

}  // namespace torch_ops::device
