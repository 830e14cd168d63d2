#include "torch_ops/runtime/device_query.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops {
namespace {

std::string sm90_obstacle(int compute_capability) {
  if (compute_capability != 90) return "the GPU is not a Hopper";
  if (TORCH_OPS_SM90_KERNELS == 0)
    return "TORCH_CUDA_ARCH_LIST left the Hopper kernel out of this build";
  const char* disable = std::getenv("TORCH_OPS_DISABLE_SM90");
  if (disable != nullptr && *disable != '\0' && std::string_view(disable) != "0") {
    return "TORCH_OPS_DISABLE_SM90 is set";
  }
  return {};
}

DeviceDescription query(int device, int partition_sms, cudaStream_t stream) {
  const runtime::SetUpDuringCapture set_up;
  cudaDeviceProp properties{};
  runtime::check(cudaGetDeviceProperties(&properties, device), "read the device's properties");
  DeviceDescription description;
  description.name = properties.name;
  description.compute_capability = 10 * properties.major + properties.minor;
  description.sm_count = partition_sms > 0 ? partition_sms : properties.multiProcessorCount;
  description.is_partition = partition_sms > 0;
  description.rates =
      DeviceRates::of(description.name, runtime::device_attribute(cudaDevAttrMemoryClockRate),
                      properties.memoryBusWidth, runtime::device_attribute(cudaDevAttrClockRate));
  description.sm90_obstacle = sm90_obstacle(description.compute_capability);
  // cuBLASLt needs them too, where a partition may not hold its clusters.
  if (description.sm90_obstacle.empty() ||
      (description.is_partition && description.compute_capability >= 90)) {
    description.resident_clusters[1] = description.sm_count;
    for (int blocks = 2; blocks <= kMaxClusterBlocks; ++blocks) {
      description.resident_clusters[blocks] =
          std::min(runtime::resident_clusters(blocks, stream), description.sm_count / blocks);
    }
  }
  return description;
}

}  // namespace

const DeviceDescription& describe_device(cudaStream_t stream) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<int, int>, DeviceDescription>;
  const int device = runtime::current_device();
  const int partition_sms = runtime::partition_sm_count(stream);
  const std::scoped_lock lock(mutex);
  const auto found = known.find({device, partition_sms});
  if (found != known.end()) return found->second;
  return known[{device, partition_sms}] = query(device, partition_sms, stream);
}

}  // namespace torch_ops
