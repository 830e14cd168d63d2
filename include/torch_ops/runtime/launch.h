// Launches as a programmatic dependent, where the GPU and the build have that, and in clusters.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <type_traits>

namespace torch_ops::runtime {

// Two kernels share an SM only if they divide its memory alike between shared memory and L1. So one
// that is to overlap a linear layer asks for that kernel's division, even if it needs none itself.
inline constexpr int kSharedPercentForOverlap = 100;
inline constexpr int kDefaultSharedPercent = -1;  // The driver decides.

struct Grid {
  std::int64_t blocks;
  dim3 threads;
  std::size_t shared_bytes = 0;                // Dynamic.
  int shared_percent = kDefaultSharedPercent;  // Of an SM's memory; the rest is L1.
  int cluster_blocks = 1;                      // Along x. More than 1 needs Hopper.
};

// Throws what a launch would if this build has no code that the device can run.
void check_kernels_load(int device);

// The compute capability (90 for 9.0) that the current device's portable kernels were compiled for.
// It is below the GPU's own where that runs older code.
int portable_code_capability();

// How many clusters of this size the stream's SMs hold at once, with one block on each SM.
int resident_clusters(int cluster_blocks, cudaStream_t stream);

void launch_early_untyped(const void* kernel, const Grid& grid, cudaStream_t stream,
                          void** arguments);
std::size_t allow_all_shared_memory_untyped(const void* kernel);

// Lifts the limit of 48 KiB for a kernel that has no static shared memory, and returns the new one.
template <class... Parameters>
std::size_t allow_all_shared_memory(void (*kernel)(Parameters...)) {
  return allow_all_shared_memory_untyped(reinterpret_cast<const void*>(kernel));
}

// The kernel may start while the stream's previous one still runs, so each of its blocks must call
// wait_for_previous_kernel().
template <class... Parameters>
void launch_early(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
                  std::type_identity_t<Parameters>... arguments) {
  std::array<void*, sizeof...(Parameters)> addresses{&arguments...};
  launch_early_untyped(reinterpret_cast<const void*>(kernel), grid, stream, addresses.data());
}

// The same for a kernel that is compiled for Hopper alone, and so always starts early.
void launch_sm90_early(const void* kernel, const Grid& grid, cudaStream_t stream, void** arguments);

}  // namespace torch_ops::runtime
