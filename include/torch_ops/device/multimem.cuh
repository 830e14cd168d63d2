// Stores that an NVSwitch hands to every device of a multicast object.
#pragma once

namespace torch_ops::device {

// The instruction only takes floats, whose bits it leaves alone.
__device__ __forceinline__ void store_to_all_devices(float4* multicast, float4 bits) {
#if __CUDA_ARCH__ >= 900
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(multicast),
               "f"(bits.x), "f"(bits.y), "f"(bits.z), "f"(bits.w)
               : "memory");
#else
  __trap();
#endif
}

// The memory is read through other addresses than it was written through.
__device__ __forceinline__ void fence_aliases() {
  asm volatile("fence.proxy.alias;" ::: "memory");
  __threadfence_system();
}

}  // namespace torch_ops::device
