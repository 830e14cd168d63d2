// Control over who runs when (lanes, register budgets, programmatic dependent launch), prefetches,
// and single instructions that the compiler would otherwise do worse.
#pragma once

#include <cstdint>

namespace torch_ops::device {

inline constexpr unsigned kAllLanes = ~0U;

// The compiler keeps the result, and what follows from it, in uniform registers.
__device__ __forceinline__ int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// True in one lane of a converged warp. Unlike lane == 0, it tells the compiler so.
__device__ __forceinline__ bool elect_one_lane() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// threadIdx.x, but read anew, so that the compiler cannot hoist what depends on it out of a loop
// and hold that in registers.
__device__ __forceinline__ int thread_index_afresh() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Hides a value from the optimiser. A copy made with it stays in its branch, where plain copies
// would become one select for each.
__device__ __forceinline__ float opaque(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

// An address in global memory, `count` strides on, in one instruction. Left to itself, the compiler
// widens both factors and works out the base anew each time.
template <class T>
__device__ __forceinline__ T* advanced(T* base, std::uint32_t count, std::uint32_t stride_bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(count), "r"(stride_bytes));
  __builtin_assume(__isGlobal(base));
  return base;
}

// A predicated load. `if` would add a branch, or a register move that waits for the load.
__device__ __forceinline__ void load_if(bool condition, std::uint32_t& to,
                                        const std::uint32_t* global) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u32 %0, [%1]; }"
               : "+r"(to)
               : "l"(global), "r"(static_cast<int>(condition))
               : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void shrink_warpgroup_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_warpgroup_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Before this, the stream's previous kernel may still be writing: global memory is off limits,
// except for prefetches to L2, which is coherent, and reads past L1 that only guide those. Before
// Hopper, no kernel starts early.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address) : "memory");
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// From Hopper on. The address and the size are multiples of 16.
__device__ __forceinline__ void prefetch_to_l2(const void* first, std::uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
}

}  // namespace torch_ops::device
