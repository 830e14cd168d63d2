// A barrier in shared memory that counts arrivals and bytes.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cuda/ptx>

#include "torch_ops/device/shared_memory.cuh"

namespace torch_ops::device::mbarrier {

__device__ __forceinline__ void initialize(SharedAddress barrier, int arrivals) {
  cuda::ptx::mbarrier_init(&shared_at<std::uint64_t>(barrier), arrivals);
}

// After this the block, or the cluster if peers take part, must sync before it uses the barriers.
__device__ __forceinline__ void publish_initialization() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

__device__ __forceinline__ void arrive_expecting_bytes(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// This thread's arrival, made once its earlier cp.async copies have landed.
__device__ __forceinline__ void arrive_after_async_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// At a barrier anywhere in the cluster. Not cuda::ptx's form: that releases at cluster scope, a
// fence that a reader has no need for. Predicated, since a branch would make the caller's loop
// divergent to the compiler and cost it the uniform registers.
__device__ __forceinline__ void arrive_if(bool condition, SharedAddress mapped_barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(mapped_barrier),
      "r"(static_cast<int>(condition))
      : "memory");
}

#ifdef TORCH_OPS_WATCH_BARRIERS
// Turns a hang into a report and an error. The trap comes a second after the report, so that every
// stuck warp has made its own.
__device__ __forceinline__ void watch(SharedAddress barrier, int parity) {
  constexpr std::uint64_t kSecondNs = 1'000'000'000;
  const std::uint64_t start_ns = cuda::ptx::get_sreg_globaltimer();
  bool has_reported = threadIdx.x % warpSize != 0;
  while (!cuda::ptx::mbarrier_try_wait_parity(&shared_at<std::uint64_t>(barrier), parity)) {
    const std::uint64_t waited_ns = cuda::ptx::get_sreg_globaltimer() - start_ns;
    if (waited_ns > 2 * kSecondNs) __trap();
    if (waited_ns > kSecondNs && !has_reported) {
      printf("block %u, warp %u waits on barrier %#x for parity %d\n", blockIdx.x,
             threadIdx.x / warpSize, barrier & 0xFFFFFF, parity);
      has_reported = true;
    }
  }
}
#endif

// Until the phase of this parity is over.
__device__ __forceinline__ void wait(SharedAddress barrier, int parity) {
#ifdef TORCH_OPS_WATCH_BARRIERS
  watch(barrier, parity);
#endif
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

}  // namespace torch_ops::device::mbarrier
