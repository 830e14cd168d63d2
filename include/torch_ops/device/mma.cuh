// One warp's matrix multiplication, from registers: D[16, 8] += A[16, 16] @ B[8, 16].T. A and D lie
// in a warp's registers as they do for wgmma, and B as ldmatrix leaves its two halves.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace torch_ops::device {

template <class Element>
__device__ __forceinline__ void multiply_in_warp(float* d, const std::uint32_t (&a)[4],
                                                 const std::uint32_t* b) {
  if constexpr (std::is_same_v<Element, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

// Transposes an 8 x 8 matrix of 16-bit elements, of which each lane holds a pair. That turns one
// product's rounded D into the next one's B.
__device__ __forceinline__ std::uint32_t transposed_in_warp(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace torch_ops::device
