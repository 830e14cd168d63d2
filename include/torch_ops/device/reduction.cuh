// Sums over threads, always in the same order.
#pragma once

namespace torch_ops::device {

// Over each aligned group of kLanes lanes. All of them get it.
template <int kLanes = 32, class Sum>
__device__ __forceinline__ Sum warp_sum(Sum value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

// Every thread of the block calls it once, and gets the sum.
template <int kThreads, class Sum>
__device__ __forceinline__ Sum block_sum(Sum value) {
  constexpr int kWarps = kThreads / 32;
  __shared__ Sum of_warps[kWarps];
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum<kWarps>(of_warps[threadIdx.x % kWarps]);
}

}  // namespace torch_ops::device
