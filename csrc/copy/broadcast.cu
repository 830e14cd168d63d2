#include <algorithm>

#include "torch_ops/copy.h"
#include "torch_ops/device/multimem.cuh"
#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops::copy {
namespace {

constexpr int kThreads = 512;

__global__ void broadcast_kernel(float4* multicast, const float4* from, std::size_t count) {
  for (std::size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    device::store_to_all_devices(multicast + i, from[i]);
  }
  device::fence_aliases();
}

}  // namespace

void launch_broadcast(void* multicast, const void* from, std::size_t bytes, cudaStream_t stream) {
  const std::size_t count = bytes / sizeof(float4);
  if (count == 0) return;
  if (runtime::portable_code_capability() < 90)
    throw UnsupportedError("TORCH_CUDA_ARCH_LIST left 9.0 out of this build");
  const int blocks = std::min<std::size_t>(ceil_div(count, kThreads), runtime::sm_count(stream));
  broadcast_kernel<<<blocks, kThreads, 0, stream>>>(static_cast<float4*>(multicast),
                                                    static_cast<const float4*>(from), count);
  runtime::check(cudaGetLastError(), "launch the broadcast");
}

}  // namespace torch_ops::copy
