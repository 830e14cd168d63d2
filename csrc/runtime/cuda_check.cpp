#include "torch_ops/runtime/cuda_check.h"

#include <string>

namespace torch_ops::runtime {
namespace {

// As TORCH_CUDA_ARCH_LIST spells it.
std::string compute_capability() {
  int device = 0;
  cudaDeviceProp properties{};
  if (cudaGetDevice(&device) != cudaSuccess ||
      cudaGetDeviceProperties(&properties, device) != cudaSuccess) {
    cudaGetLastError();
    return "its compute capability";
  }
  return concat(properties.major, ".", properties.minor);
}

std::string advice_to_rebuild() {
  return concat("torch_ops has kernels for " TORCH_OPS_PORTABLE_TARGETS
                ". Build it again for this GPU: on this machine with TORCH_CUDA_ARCH_LIST unset, "
                "or anywhere with ",
                compute_capability(), " in that list");
}

}  // namespace

void throw_error(cudaError_t status, const char* action) {
  cudaGetLastError();  // Else the next caller in this thread, PyTorch perhaps, reports it again.
  const std::string message = concat("CUDA could not ", action, ": ", cudaGetErrorString(status));
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      throw UnsupportedError(concat(message, ". ", advice_to_rebuild(), "."));
    case cudaErrorUnsupportedPtxVersion:
      throw UnsupportedError(concat(
          message, " ", advice_to_rebuild(), ". Or update the driver to one for CUDA ",
          CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10, ", which can compile the PTX."));
    case cudaErrorNotSupported:
      throw UnsupportedError(message);
    case cudaErrorMemoryAllocation:
      throw OutOfMemoryError(message);
    default:
      throw Error(message);
  }
}

}  // namespace torch_ops::runtime
