#pragma once

#include <cuda_runtime_api.h>

namespace torch_ops {

// alpha and beta, where cuBLASLt is to read them from the device.
struct DeviceFactors {
  alignas(16) float alpha;
  alignas(16) float beta;
};

// Unlike a copy from the host, this can be captured in a graph.
void launch_store_factors(DeviceFactors* to, DeviceFactors factors, cudaStream_t stream);

}  // namespace torch_ops
