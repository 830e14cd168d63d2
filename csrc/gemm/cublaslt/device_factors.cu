#include "gemm/cublaslt/device_factors.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops {
namespace {

__global__ void store_factors_kernel(DeviceFactors* to, DeviceFactors factors) { *to = factors; }

}  // namespace

void launch_store_factors(DeviceFactors* to, DeviceFactors factors, cudaStream_t stream) {
  store_factors_kernel<<<1, 1, 0, stream>>>(to, factors);
  runtime::check(cudaGetLastError(), "store alpha and beta");
}

}  // namespace torch_ops
