// Compiled once for each row of kKernelConfigs, so that the rows build in parallel.
#include "gemm/sm90/kernel.cuh"

namespace torch_ops::sm90 {

template <int kConfig>
const void* kernel_for(DType dtype) {
  return reinterpret_cast<const void*>(dtype == DType::kFloat16
                                           ? &linear_kernel<Variant<__half, kConfig>>
                                           : &linear_kernel<Variant<__nv_bfloat16, kConfig>>);
}

template const void* kernel_for<TORCH_OPS_SM90_CONFIG>(DType);

}  // namespace torch_ops::sm90
