#pragma once

#include <cuda_runtime_api.h>

#include "torch_ops/core/error.h"

namespace torch_ops::runtime {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Else the next caller in this thread, PyTorch perhaps, reports it again.
  const std::string message = concat("CUDA could not ", action, ": ", cudaGetErrorString(status));
  if (status == cudaErrorNotSupported) throw UnsupportedError(message);
  if (status == cudaErrorMemoryAllocation) throw OutOfMemoryError(message);
  throw Error(message);
}

}  // namespace torch_ops::runtime
