// Warpgroup matrix multiplication: D[64, width] += A[64, 16] @ B[width, 16].T. B lies in shared
// memory, and A there or in registers.
//
// Thread t of the warpgroup holds, in d[4 * g + i], row 16 * (t / 32) + t % 32 / 4 + 8 * (i / 2)
// and column 8 * g + 2 * (t % 4) + i % 2.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "torch_ops/device/shared_memory.cuh"

namespace torch_ops::device::wgmma {

// An operand whose rows are 128 or 64 swizzled bytes of K, as TMA lays them out.
template <int kRowBytes>
class SwizzledOperand {
 public:
  __device__ __forceinline__ explicit SwizzledOperand(SharedAddress address)
      : start_((address & 0x3FFFF) >> 4) {}

  __device__ __forceinline__ SwizzledOperand plus_bytes(int bytes) const {
    SwizzledOperand moved = *this;
    moved.start_ += static_cast<std::uint32_t>(bytes) >> 4;
    return moved;
  }

  __device__ __forceinline__ std::uint64_t bits() const {
    constexpr std::uint64_t kEightRowsApart = std::uint64_t{8 * kRowBytes >> 4} << 32;
    constexpr std::uint64_t kSwizzle = std::uint64_t{kRowBytes == 128 ? 1 : 2} << 62;
    return kSwizzle | kEightRowsApart | start_;
  }

 private:
  std::uint32_t start_;
};

using Descriptor = SwizzledOperand<128>;

// A 16-bit operand that wgmma transposes: 16 swizzled rows, one for each element of K. A B that is
// over 64 wide continues in the next box, 64 rows further on.
struct Transposed {
  Descriptor rows;

  __device__ __forceinline__ std::uint64_t bits() const {
    constexpr std::uint64_t kBoxesApart = std::uint64_t{64 * 128 >> 4} << 16;
    return rows.bits() | kBoxesApart;
  }
};

template <class Operand>
concept InSharedMemory = requires(Operand operand) { operand.bits(); };

// A thread's share of A: a[i] has row 16 * (t / 32) + t % 32 / 4 + 8 * (i % 2), and columns
// 8 * (i / 2) + 2 * (t % 4) and the next.
using Fragment = std::uint32_t[4];

// e4m3, of which an instruction takes 32 columns.
struct Float8;

// PTX names every accumulator register, so each width is its own statement. The build writes them
// out from wgmma_instruction.cuh.in.
template <class Element, int kWidth>
struct Instruction;

#include "torch_ops/device/wgmma_instructions.cuh"

// Uses the first kWidth / 2 registers of `d`, and overwrites them unless `accumulate`.
template <class Element, int kWidth, int kRegisters, InSharedMemory A, InSharedMemory B>
__device__ __forceinline__ void multiply(float (&d)[kRegisters], A a, B b, bool accumulate) {
  constexpr bool kTransposesA = std::is_same_v<A, Transposed>;
  constexpr bool kTransposesB = std::is_same_v<B, Transposed>;
  static_assert(kWidth / 2 <= kRegisters);
  static_assert(!std::is_same_v<Element, Float8> || !(kTransposesA || kTransposesB));
  Instruction<Element, kWidth>::template issue<kTransposesA, kTransposesB>(d, a.bits(), b.bits(),
                                                                           accumulate);
}

// `a` is read late too, so it must not be written until its group has completed.
template <class Element, int kWidth, int kRegisters>
__device__ __forceinline__ void multiply(float (&d)[kRegisters], const Fragment& a, Descriptor b,
                                         bool accumulate) {
  static_assert(kWidth / 2 <= kRegisters);
  Instruction<Element, kWidth>::issue(d, a, b.bits(), accumulate);
}

// Keeps the compiler from moving the fragment's computation past begin_group().
__device__ __forceinline__ void order_writes(Fragment& a) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

__device__ __forceinline__ void begin_group() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma writes late. After wait<0>, this keeps reads behind it.
template <int kWidth, int kRegisters>
__device__ __forceinline__ void order_reads(float (&d)[kRegisters]) {
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

}  // namespace torch_ops::device::wgmma
