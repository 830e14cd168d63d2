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

// Arithmetic on both halves at once. Subnormals are kept, and each operation rounds once.
template <class Element>
struct ElementPair {
  static constexpr bool kIsHalf = std::is_same_v<Element, __half>;

  std::uint32_t bits;

  // 2^exponent in both halves, which must be a normal number.
  static __device__ __forceinline__ constexpr ElementPair power_of_two(int exponent) {
    return {(kIsHalf ? (exponent + 15U) << 10 : (exponent + 127U) << 7) * 0x10001U};
  }

  // The low (0) or the high (1) half, in both. It becomes a modifier of the instruction that uses
  // it.
  __device__ __forceinline__ ElementPair broadcast(int half) const {
    ElementPair both;
    if (half == 0) {
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }"
          : "=r"(both.bits)
          : "r"(bits));
    } else {
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }"
          : "=r"(both.bits)
          : "r"(bits));
    }
    return both;
  }

  __device__ __forceinline__ constexpr ElementPair operator-() const { return {bits ^ 0x80008000}; }

  __device__ __forceinline__ ElementPair operator*(ElementPair other) const {
    ElementPair product;
    if constexpr (kIsHalf) {
      asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product.bits) : "r"(bits), "r"(other.bits));
    } else {
      asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product.bits) : "r"(bits), "r"(other.bits));
    }
    return product;
  }

  friend __device__ __forceinline__ ElementPair fma(ElementPair a, ElementPair b, ElementPair c) {
    ElementPair sum;
    if constexpr (kIsHalf) {
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum.bits) : "r"(a.bits), "r"(b.bits), "r"(c.bits));
    } else {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum.bits) : "r"(a.bits), "r"(b.bits), "r"(c.bits));
    }
    return sum;
  }
};

// Two e4m3 codes, exactly.
__device__ __forceinline__ ElementPair<__half> widen_e4m3_pair(std::uint16_t codes) {
  ElementPair<__half> pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair.bits) : "h"(codes));
  return pair;
}

// Like __byte_perm, but a selector's top bit fills its byte with the chosen byte's sign.
__device__ __forceinline__ std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high,
                                                       std::uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// One predicated instruction, where the compiler would add a select.
__device__ __forceinline__ void permute_bytes_if(bool condition, std::uint32_t& low,
                                                 std::uint32_t high, std::uint32_t selectors) {
  asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p prmt.b32 %0, %0, %1, %2; }"
      : "+r"(low)
      : "r"(high), "r"(selectors), "r"(static_cast<int>(condition)));
}

}  // namespace torch_ops::device
