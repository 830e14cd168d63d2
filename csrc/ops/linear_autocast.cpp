// Under autocast, linear runs in F.linear's dtype. As in PyTorch, the out= form is left alone.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "ops/linear.h"

namespace torch_ops::ops {
namespace {

template <c10::DeviceType kDevice>
Tensor linear_autocast(const LinearCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard below(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const auto cast = [](const auto& tensor, at::ScalarType dtype) {
    return at::autocast::cached_cast(dtype, tensor, kDevice);
  };
  const at::ScalarType low = at::autocast::get_autocast_dtype(kDevice);
  return LinearCall{cast(call.x, low),
                    cast(call.weight, low),
                    cast(call.bias, low),
                    call.activation,
                    cast(call.residual, call.out_dtype.value_or(low)),
                    call.out_dtype,
                    call.batch_invariant,
                    call.plan}
      .dispatch();
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) {
  library.impl("linear", TORCH_FN(with_linear_signature<linear_autocast<c10::DeviceType::CPU>>));
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) {
  library.impl("linear", TORCH_FN(with_linear_signature<linear_autocast<c10::DeviceType::CUDA>>));
}

}  // namespace torch_ops::ops
