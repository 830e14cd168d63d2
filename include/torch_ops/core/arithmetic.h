// Arithmetic that host and device code share.
#pragma once

#ifdef __CUDACC__
#define TORCH_OPS_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TORCH_OPS_HOST_DEVICE inline
#endif

namespace torch_ops {

template <class T, class U>
TORCH_OPS_HOST_DEVICE constexpr auto ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
TORCH_OPS_HOST_DEVICE constexpr auto round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

// How much of [begin, begin + size) lies below `end`.
TORCH_OPS_HOST_DEVICE constexpr int clipped_size(int begin, int size, int end) {
  const int left = end - begin;
  if (left < 0) return 0;
  return left < size ? left : size;
}

}  // namespace torch_ops
