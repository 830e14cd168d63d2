// Compiled once for each row of kKernelConfigs, so that the rows build in parallel.
#include "gemm/sm90/kernel.cuh"

namespace torch_ops::sm90 {

template <int kConfig, bool kSiblings>
const void* kernel_of_dtype(DType dtype) {
  if (dtype == DType::kFloat16) {
    return reinterpret_cast<const void*>(&linear_kernel<Variant<kSiblings, __half, kConfig>>);
  }
  return reinterpret_cast<const void*>(&linear_kernel<Variant<kSiblings, __nv_bfloat16, kConfig>>);
}

template <int kConfig>
const void* kernel_for(DType dtype, bool has_siblings) {
  if constexpr (!kKernelConfigs[kConfig].gated) {
    if (has_siblings) return kernel_of_dtype<kConfig, true>(dtype);
  }
  return kernel_of_dtype<kConfig, false>(dtype);
}

template const void* kernel_for<TORCH_OPS_SM90_CONFIG>(DType, bool);

}  // namespace torch_ops::sm90
