// Programmatic dependent launch for the portable kernels, where the GPU and the build have it.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <type_traits>

namespace torch_ops::runtime {

void launch_early_untyped(const void* kernel, std::int64_t blocks, int threads, cudaStream_t stream,
                          void** arguments);

// The kernel may start while the stream's previous one still runs, so each of its blocks must call
// wait_for_previous_kernel().
template <class... Parameters>
void launch_early(void (*kernel)(Parameters...), std::int64_t blocks, int threads,
                  cudaStream_t stream, std::type_identity_t<Parameters>... arguments) {
  std::array<void*, sizeof...(Parameters)> addresses{&arguments...};
  launch_early_untyped(reinterpret_cast<const void*>(kernel), blocks, threads, stream,
                       addresses.data());
}

}  // namespace torch_ops::runtime
