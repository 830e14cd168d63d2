#include "ops/gemm/linear/route.h"

#include "ops/binding/argument_checks.h"
#ifdef TORCH_OPS_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/binding/tensor_layout.h"
#include "torch_ops/gemm.h"
#endif

namespace torch_ops::ops::linear {

LinearRoute linear_route(c10::Device device, at::ScalarType dtype,
                         [[maybe_unused]] bool has_unaligned_transpose,
                         [[maybe_unused]] bool batch_invariant) {
  if (!is_supported(dtype)) return {Backend::kNone, "our operators do not take this dtype"};
  if (device.is_meta()) return {Backend::kMeta};
  if (device.is_cpu()) return {Backend::kCpu};
#ifdef TORCH_OPS_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    const char* why =
        why_always_cublaslt({to_dtype(dtype), has_unaligned_transpose, batch_invariant},
                            describe_device(c10::cuda::getCurrentCUDAStream()));
    if (why == nullptr) return {Backend::kHopper};
    return {batch_invariant ? Backend::kNone : Backend::kCublasLt, why};
  }
#endif
  return {Backend::kNone, "this build has no kernels for this device"};
}

}  // namespace torch_ops::ops::linear
