// Tensor copies. They are written out because cuda::ptx has no cache hints.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

#include "torch_ops/device/cache_policy.cuh"
#include "torch_ops/device/shared_memory.cuh"

namespace torch_ops::device::tma {

__device__ __forceinline__ void prefetch_descriptor(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void prefetch_to_l2(const CUtensorMap& map, int column, int row,
                                               CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;" ::"l"(&map),
      "r"(column), "r"(row), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void load(SharedAddress to, const CUtensorMap& map, int column, int row,
                                     SharedAddress barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy)
      : "memory");
}

// To the same address and barrier in every block whose rank is set in `blocks`.
__device__ __forceinline__ void multicast(SharedAddress to, const CUtensorMap& map, int column,
                                          int row, SharedAddress barrier, CachePolicy policy,
                                          std::uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(blocks), "l"(policy)
      : "memory");
}

// The same three for a three-dimensional map. `at.x` is the innermost coordinate.
__device__ __forceinline__ void prefetch_to_l2(const CUtensorMap& map, int3 at,
                                               CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(
          &map),
      "r"(at.x), "r"(at.y), "r"(at.z), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void load(SharedAddress to, const CUtensorMap& map, int3 at,
                                     SharedAddress barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void multicast(SharedAddress to, const CUtensorMap& map, int3 at,
                                          SharedAddress barrier, CachePolicy policy,
                                          std::uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(blocks), "l"(policy)
      : "memory");
}

// And for a four-dimensional one.
__device__ __forceinline__ void prefetch_to_l2(const CUtensorMap& map, int4 at,
                                               CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          &map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void load(SharedAddress to, const CUtensorMap& map, int4 at,
                                     SharedAddress barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void multicast(SharedAddress to, const CUtensorMap& map, int4 at,
                                          SharedAddress barrier, CachePolicy policy,
                                          std::uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(blocks), "l"(policy)
      : "memory");
}

// From a five-dimensional map, innermost coordinate first. Unlike the others it is portable to
// later GPUs: on sm_120, .shared::cluster compiles to a call into the driver.
__device__ __forceinline__ void load(SharedAddress to, const CUtensorMap& map, const int (&at)[5],
                                     SharedAddress barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier),
      "l"(policy)
      : "memory");
}

// Comes between ordinary writes to shared memory and their being read by TMA or wgmma.
__device__ __forceinline__ void publish_shared_writes() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

__device__ __forceinline__ void store(const CUtensorMap& map, int column, int row,
                                      SharedAddress from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
}

__device__ __forceinline__ void commit_stores() { cuda::ptx::cp_async_bulk_commit_group(); }

// Until all but the last kPending commits of this thread have read their source.
template <int kPending>
__device__ __forceinline__ void wait_for_store_reads() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
}

}  // namespace torch_ops::device::tma
