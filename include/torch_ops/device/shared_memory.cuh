// Shared memory by 32-bit address, which is what PTX takes and costs one register, not two.
#pragma once

#include <cstdint>

namespace torch_ops::device {

using SharedAddress = std::uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ __forceinline__ T& shared_at(SharedAddress address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// A SharedAddress that steps by elements.
template <class T>
struct SharedPointer {
  SharedAddress address;

  __device__ __forceinline__ SharedPointer operator+(int count) const {
    return {address + count * static_cast<SharedAddress>(sizeof(T))};
  }
  __device__ __forceinline__ T& operator*() const { return shared_at<T>(address); }

  template <class Other>
  __device__ __forceinline__ SharedPointer<Other> as() const {
    return {address};
  }
};

// Into a whole register. The compiler would keep a 16-bit value, and widen it at every use.
__device__ __forceinline__ std::uint32_t load_two_bytes(SharedAddress address) {
  std::uint32_t bytes;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bytes) : "r"(address) : "memory");
  return bytes;
}

// Where the 128-byte swizzle puts a row's 16-byte piece, in a buffer aligned to 1024 bytes.
__device__ __forceinline__ std::uint32_t swizzled_offset(int row, int piece) {
  return row * 128 + (piece ^ (row & 7)) * 16;
}

// Four 8 x 8 matrices of 16-bit elements, transposed on the way. Each lane addresses one row.
__device__ __forceinline__ void store_matrices_transposed(SharedAddress row,
                                                          const std::uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(SharedAddress row,
                                                         std::uint32_t (&pairs)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row)
               : "memory");
}

// The same without transposing.
__device__ __forceinline__ void load_matrices(SharedAddress row, std::uint32_t (&pairs)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row)
               : "memory");
}

// Writes zeros if not `from_exists`.
template <int kBytes>
__device__ __forceinline__ void copy_async(SharedAddress to, const void* from,
                                           bool from_exists = true) {
  const int bytes = from_exists ? kBytes : 0;
  if constexpr (kBytes == 16) {  // Only this size can bypass L1.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                 "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

// copy_async<16> if `condition`, predicated instead of behind a branch.
__device__ __forceinline__ void copy_async_if(bool condition, SharedAddress to, const void* from,
                                              bool from_exists) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::
          "r"(to),
      "l"(from), "r"(from_exists ? 16 : 0), "r"(static_cast<int>(condition))
      : "memory");
}

__device__ __forceinline__ void wait_for_async_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ void commit_async_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Until at most the newest kPending of this thread's groups are in flight.
template <int kPending>
__device__ __forceinline__ void wait_for_async_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Barrier 0 belongs to __syncthreads.
__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts towards such a barrier's threads, and does not wait.
__device__ __forceinline__ void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace torch_ops::device
