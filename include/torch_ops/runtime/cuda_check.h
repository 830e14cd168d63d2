#pragma once

#include <cuda_runtime_api.h>

#include "torch_ops/core/error.h"

namespace torch_ops::runtime {

// Throws the kind of Error that fits the status. Where the GPU cannot run our kernels, that is an
// UnsupportedError with the remedy.
[[noreturn]] void throw_error(cudaError_t status, const char* action);

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw_error(status, action);
}

}  // namespace torch_ops::runtime
