// Sums over threads, always in the same order.
#pragma once

#include "torch_ops/device/complex.cuh"

namespace torch_ops::device {

template <class Sum>
__device__ __forceinline__ Sum from_opposite_lane(Sum value, int distance) {
  if constexpr (kIsComplex<Sum>) {
    return {from_opposite_lane(value.real, distance),
            from_opposite_lane(value.imaginary, distance)};
  } else {
    return __shfl_xor_sync(~0U, value, distance);
  }
}

// Over those lanes of each aligned group of `lanes` that are a multiple of `spacing` apart. Both
// are powers of two. The whole warp calls it, and every lane gets its sum.
template <class Sum>
__device__ __forceinline__ Sum warp_sum(Sum value, int lanes = 32, int spacing = 1) {
  for (int distance = lanes >> 1; distance >= spacing; distance >>= 1)
    value += from_opposite_lane(value, distance);
  return value;
}

// Combines the values of this lane and of all before it. The whole warp calls it.
template <class Combine>
__device__ __forceinline__ int warp_scan(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0U, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(earlier, value);
  }
  return value;
}

__device__ __forceinline__ int warp_prefix_sum(int value) {
  return warp_scan(value, [](int a, int b) { return a + b; });
}

// Every thread of the block calls it once, and gets the sum.
template <int kThreads, class Sum>
__device__ __forceinline__ Sum block_sum(Sum value) {
  constexpr int kWarps = kThreads / 32;
  __shared__ Sum of_warps[kWarps];
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(of_warps[threadIdx.x % kWarps], kWarps);
}

}  // namespace torch_ops::device
