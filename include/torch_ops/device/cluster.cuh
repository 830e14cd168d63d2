// Thread block clusters and their distributed shared memory.
#pragma once

#include <cuda/ptx>

#include "torch_ops/device/shared_memory.cuh"

namespace torch_ops::device::cluster {

__device__ __forceinline__ int rank() { return cuda::ptx::get_sreg_cluster_ctarank(); }
__device__ __forceinline__ int index() { return cuda::ptx::get_sreg_clusterid_x(); }
__device__ __forceinline__ int count() { return cuda::ptx::get_sreg_nclusterid_x(); }

// The same place in another block's shared memory.
__device__ __forceinline__ SharedAddress in_block(SharedAddress address, int rank) {
  SharedAddress mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Writes 16 bytes to a block and reports them to a barrier there, which saves a fence.
__device__ __forceinline__ void send(SharedAddress mapped, const float* four,
                                     SharedAddress mapped_barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(mapped),
      "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(mapped_barrier)
      : "memory");
}

// A barrier for all threads of all blocks. It is relaxed: it does not publish their writes.
__device__ __forceinline__ void sync() {
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
  cuda::ptx::barrier_cluster_wait();
}

// Its released name.
__device__ __forceinline__ void meet() { sync(); }

}  // namespace torch_ops::device::cluster
