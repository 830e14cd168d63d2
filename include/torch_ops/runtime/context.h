// What the calling thread and its stream run on.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace torch_ops::runtime {

struct Driver;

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

// Makes a device the current one while it lives. The thread then gets back the context that it had,
// or none: going back by cudaSetDevice would start one on device 0, which costs hundreds of MB.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const Driver& calls, int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  const Driver& calls_;
};

// For destructors, which can neither throw nor leave an error for the thread's next caller to find.
void clean_up_on(int device, const std::function<cudaError_t()>& step) noexcept;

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
