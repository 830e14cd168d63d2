// What the calling thread and its stream run on.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

namespace torch_ops::runtime {

// False without a driver or a GPU, and in a process that was forked after CUDA had started.
bool has_usable_device();

// Of the current device.
std::string device_name();

// The current device. Gives the thread a context if it has none yet, as driver calls need one.
int current_device();

// Of the current device.
int device_attribute(cudaDeviceAttr attribute);

// The SMs of the stream's green context, or 0 if it may use the whole device.
int partition_sm_count(cudaStream_t stream);

// The SMs that the stream may use.
int sm_count(cudaStream_t stream);

// Makes a device the current one while it lives.
class DeviceScope {
 public:
  explicit DeviceScope(int device) noexcept {
    cudaGetDevice(&before_);
    cudaSetDevice(device);
  }
  ~DeviceScope() { cudaSetDevice(before_); }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int before_ = 0;
};

// While one lives, this thread may do one-time set-up, such as creating a library's handle,
// although a graph is being captured.
class SetUpDuringCapture {
 public:
  SetUpDuringCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~SetUpDuringCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  SetUpDuringCapture(const SetUpDuringCapture&) = delete;
  SetUpDuringCapture& operator=(const SetUpDuringCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace torch_ops::runtime
