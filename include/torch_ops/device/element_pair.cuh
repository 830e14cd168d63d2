// Two 16-bit floats in one register.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cuda/std/bit>
#include <type_traits>

namespace torch_ops::device {

template <class Element>
__device__ __forceinline__ std::uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<Element, __half>) {
    return cuda::std::bit_cast<std::uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
  } else {
    return cuda::std::bit_cast<std::uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }
}

template <class Element>
__device__ __forceinline__ float2 widen_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<Element, __half>) {
    return __half22float2(cuda::std::bit_cast<__half2_raw>(pair));
  } else {
    return __bfloat1622float2(cuda::std::bit_cast<__nv_bfloat162_raw>(pair));
  }
}

}  // namespace torch_ops::device
