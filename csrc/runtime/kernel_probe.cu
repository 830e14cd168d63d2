// All portable kernels are built for the same targets, so an empty one answers for the others.
#include <map>
#include <mutex>

#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops::runtime {
namespace {

__global__ void probe_kernel() {}

cudaFuncAttributes load_probe() {
  const SetUpDuringCapture set_up;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, probe_kernel), "load a kernel");
  return attributes;
}

}  // namespace

void check_kernels_load(int device) {
  const DeviceScope scope(device);
  load_probe();
}

int portable_code_capability() {
  static std::mutex mutex;
  static auto& by_device = *new std::map<int, int>;
  const int device = current_device();
  const std::scoped_lock lock(mutex);
  if (const auto found = by_device.find(device); found != by_device.end()) return found->second;
  return by_device[device] = load_probe().ptxVersion;
}

int resident_clusters(int cluster_blocks, cudaStream_t stream) {
  const SetUpDuringCapture set_up;
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(cluster_blocks), 1, 1};
  // With all of an SM's shared memory, a block has the SM to itself.
  const cudaLaunchConfig_t launch{.gridDim = dim3(cluster_blocks),
                                  .blockDim = dim3(32),
                                  .dynamicSmemBytes = allow_all_shared_memory(probe_kernel),
                                  .stream = stream,
                                  .attrs = &cluster,
                                  .numAttrs = 1};
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, probe_kernel, &launch) != cudaSuccess) {
    cudaGetLastError();  // A small partition refuses large clusters.
    return 0;
  }
  return clusters;
}

}  // namespace torch_ops::runtime
