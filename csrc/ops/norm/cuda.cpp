// rms_norm on CUDA.
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/binding/launching_cuda.h"
#include "ops/binding/tensor_layout.h"
#include "ops/norm/call.h"
#include "torch_ops/norm.h"

namespace torch_ops::ops::norm {
namespace {

// A tensor as contiguous rows that are equally far apart. It is copied only if it has to be.
struct Rows {
  Tensor tensor;
  std::int64_t stride = 0;

  static Rows of(const Tensor& tensor, at::ScalarType dtype) {
    const Tensor cast = tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
    const std::optional<MatrixLayout> layout = matrix_layout(cast, Transposed::kRefused);
    return layout ? Rows{cast, layout->stride} : Rows{cast.contiguous(), cast.size(-1)};
  }

  [[nodiscard]] const void* data() const {
    return tensor.defined() ? tensor.const_data_ptr() : nullptr;
  }
};

Tensor by_kernel(const RmsNormCall& call, at::ScalarType dtype) {
  Tensor out = at::detail::empty_cuda(call.x.sizes(), dtype, call.x.device(), std::nullopt);
  const Rows x = Rows::of(call.x, dtype);
  const Rows weight = call.has_weight() ? Rows::of(*call.weight, dtype) : Rows();
  const Rows residual = call.has_residual() ? Rows::of(*call.residual, dtype) : Rows();
  const RmsNorm norm{.dtype = to_dtype(dtype),
                     .rows = out.numel() / out.size(-1),
                     .columns = out.size(-1),
                     .x = x.data(),
                     .x_stride = x.stride,
                     .weight = weight.data(),
                     .weight_offset = static_cast<float>(call.weight_offset),
                     .eps = static_cast<float>(call.eps_or_default()),
                     .residual = residual.data(),
                     .residual_stride = residual.stride,
                     .out = out.mutable_data_ptr()};
  naming_the_op(RmsNormCall::kName,
                [&] { launch_rms_norm(norm, c10::cuda::getCurrentCUDAStream()); });
  return out;
}

Tensor rms_norm_cuda(const RmsNormCall& call) {
  call.check();
  const c10::cuda::CUDAGuard device(call.x.device());
  if (call.x.numel() == 0 || call.wide_dtype() == at::kDouble) {
    return call.by_pytorch_in_fixed_order();
  }
  const at::ScalarType dtype = call.x.scalar_type();
  if (!call.has_weight() || call.weight->scalar_type() == dtype) return by_kernel(call, dtype);
  // The kernel takes one dtype. float32 holds both exactly, so the result is still rounded once.
  return by_kernel(call, at::kFloat).to(dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) { implement<RmsNormCall, rms_norm_cuda>(library); }

}  // namespace torch_ops::ops::norm
