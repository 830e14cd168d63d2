#include "torch_ops/runtime/context.h"

#include <map>
#include <mutex>

#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/runtime/driver.h"

namespace torch_ops::runtime {
namespace {

// The one that the runtime API uses. It is never released, which would destroy what was made in it.
CUcontext primary_context(const Driver& calls, int device) {
  static std::mutex mutex;
  static auto& by_device = *new std::map<int, CUcontext>;
  const std::scoped_lock lock(mutex);
  if (const auto found = by_device.find(device); found != by_device.end()) return found->second;
  CUcontext context = nullptr;
  calls.check(calls.device_primary_ctx_retain(&context, device),
              concat("start a context on cuda:", device));
  return by_device[device] = context;
}

}  // namespace

bool has_usable_device() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) {
    cudaGetLastError();
    return false;
  }
  // After a fork the runtime remembers the count, but the driver refuses.
  return driver().init(0) == CUDA_SUCCESS;
}

std::string device_name() {
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "read the device's properties");
  return properties.name;
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  CUcontext context = nullptr;
  check(driver().ctx_get_current(&context), "find the current context");
  if (context == nullptr) check(cudaSetDevice(device), "give this thread a context");
  return device;
}

int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()), "read a device's attribute");
  return value;
}

int partition_sm_count(cudaStream_t stream) {
  CUgreenCtx partition = nullptr;
  check(driver().stream_get_green_ctx(stream, &partition), "find the stream's green context");
  if (partition == nullptr) return 0;
  CUdevResource resource{};
  check(driver().green_ctx_get_dev_resource(partition, &resource, CU_DEV_RESOURCE_TYPE_SM),
        "count a green context's SMs");
  return static_cast<int>(resource.sm.smCount);
}

int sm_count(cudaStream_t stream) {
  const int device = current_device();
  int count = partition_sm_count(stream);
  if (count == 0) {
    check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "count the SMs");
  }
  return count;
}

DeviceScope::DeviceScope(int device) : DeviceScope(driver(), device) {}

DeviceScope::DeviceScope(const Driver& calls, int device) : calls_(calls) {
  calls.check(calls.ctx_push_current(primary_context(calls, device)), "switch to a device");
}

DeviceScope::~DeviceScope() {
  CUcontext left = nullptr;
  calls_.ctx_pop_current.function(&left);  // A driver that could push can pop.
}

void clean_up_on(int device, const std::function<cudaError_t()>& step) noexcept {
  try {
    const DeviceScope scope(device);
    if (step() != cudaSuccess) cudaGetLastError();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The device is out of reach after a fork and at exit, and then so is what there was to clean.
  }
}

}  // namespace torch_ops::runtime
