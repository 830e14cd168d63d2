#include "torch_ops/runtime/launch.h"

#include <limits>

#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops::runtime {
namespace {

void launch(const void* kernel, const Grid& grid, bool starts_early, cudaStream_t stream,
            void** arguments) {
  require(grid.blocks <= std::numeric_limits<int>::max(), "a grid cannot have ", grid.blocks,
          " blocks");
  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  if (grid.shared_percent >= 0) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = grid.shared_percent;
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace

std::size_t allow_all_shared_memory_untyped(const void* kernel) {
  const int bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "allow a kernel more shared memory");
  return bytes;
}

void launch_early_untyped(const void* kernel, const Grid& grid, cudaStream_t stream,
                          void** arguments) {
  // A Hopper may be running older PTX, which has no wait in it.
  launch(kernel, grid, portable_code_capability() >= 90, stream, arguments);
}

void launch_sm90_early(const void* kernel, const Grid& grid, cudaStream_t stream,
                       void** arguments) {
  launch(kernel, grid, /*starts_early=*/true, stream, arguments);
}

}  // namespace torch_ops::runtime
