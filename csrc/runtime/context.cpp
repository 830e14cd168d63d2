#include "torch_ops/runtime/context.h"

#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/runtime/driver.h"

namespace torch_ops::runtime {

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

}  // namespace torch_ops::runtime
