#include "torch_ops/runtime/launch.h"

#include <limits>
#include <map>
#include <mutex>

#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops::runtime {
namespace {

// Asks about the code and not the GPU: a Hopper may be running older PTX, which has no wait in it.
// All portable kernels are built for the same targets, so one answers for the others.
bool can_wait_for_previous_kernel(const void* kernel) {
  static std::mutex mutex;
  static auto& by_device = *new std::map<int, bool>;
  const int device = current_device();
  const std::scoped_lock lock(mutex);
  if (const auto found = by_device.find(device); found != by_device.end()) return found->second;
  const SetUpDuringCapture set_up;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  return by_device[device] = attributes.ptxVersion >= 90;
}

}  // namespace

void launch_early_untyped(const void* kernel, std::int64_t blocks, int threads, cudaStream_t stream,
                          void** arguments) {
  require(blocks <= std::numeric_limits<int>::max(), "a grid cannot have ", blocks, " blocks");
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(blocks),
                                  .blockDim = dim3(threads),
                                  .dynamicSmemBytes = 0,
                                  .stream = stream,
                                  .attrs = &early,
                                  .numAttrs = can_wait_for_previous_kernel(kernel) ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace torch_ops::runtime
