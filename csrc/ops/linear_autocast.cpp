// Under autocast, linear has the dtype of F.linear(x, weight, bias) + residual. As in PyTorch, the
// out= form is left alone.
#include "ops/linear_autocast.h"

#include <ATen/autocast_mode.h>
#include <torch/library.h>

namespace torch_ops::ops {

AutocastCall::AutocastCall(const LinearCall& call, c10::DeviceType device)
    : x_(call.x),
      weight_(call.weight),
      bias_(call.bias),
      residual_(call.residual),
      call_{x_,
            weight_,
            bias_,
            call.activation,
            residual_,
            call.out_dtype,
            call.batch_invariant,
            call.plan} {
  if (!at::autocast::is_autocast_enabled(device)) return;
  const at::ScalarType low = at::autocast::get_autocast_dtype(device);
  x_ = at::autocast::cached_cast(low, x_, device);
  weight_ = at::autocast::cached_cast(low, weight_, device);
  bias_ = at::autocast::cached_cast(low, bias_, device);
  // A model's fp32 residual stream must stay one.
  if (!call.out_dtype && call.has_residual() && at::autocast::is_eligible(*residual_, device) &&
      residual_->scalar_type() != low) {
    call_.out_dtype = at::kFloat;
  }
  residual_ = at::autocast::cached_cast(call_.out_dtype.value_or(low), residual_, device);
}

namespace {

template <c10::DeviceType kDevice>
Tensor linear_autocast(const LinearCall& call) {
  const AutocastCall cast(call, kDevice);
  const c10::impl::ExcludeDispatchKeyGuard below(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  return cast.get().dispatch();
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) {
  library.impl("linear", TORCH_FN(with_linear_signature<linear_autocast<c10::DeviceType::CPU>>));
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) {
  library.impl("linear", TORCH_FN(with_linear_signature<linear_autocast<c10::DeviceType::CUDA>>));
}

}  // namespace torch_ops::ops
