// Calls as autocast passes them on. Each with_autocast returns next(the cast call).
#pragma once

#include "ops/binding/autocast.h"
#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {

// The result has the dtype of F.linear(x, weight, bias) + residual, so that a model's fp32 residual
// stream stays in fp32.
template <class Next>
auto with_autocast(const LinearCall& call, c10::DeviceType device, Next next) {
  const at::ScalarType low = at::autocast::get_autocast_dtype(device);
  std::optional<at::ScalarType> out_dtype = call.out_dtype;
  if (!out_dtype && call.has_residual() && at::autocast::is_eligible(*call.residual, device) &&
      call.residual->scalar_type() != low) {
    out_dtype = at::kFloat;
  }
  return next(LinearCall{to_autocast_dtype(call.x, device), to_autocast_dtype(call.weight, device),
                         to_autocast_dtype(call.bias, device), call.activation,
                         autocast_to(out_dtype.value_or(low), call.residual, device), out_dtype,
                         call.batch_invariant, call.plan});
}

template <class Next>
auto with_autocast(const GatedCall& call, c10::DeviceType device, Next next) {
  return next(GatedCall{
      to_autocast_dtype(call.x, device), to_autocast_dtype(call.gate_weight, device),
      to_autocast_dtype(call.up_weight, device), call.activation, call.batch_invariant, call.plan});
}

template <class Next>
auto with_autocast(const MultiCall& call, c10::DeviceType device, Next next) {
  const auto cast = [&](const auto& list) {
    auto copies = list.vec();
    for (auto& tensor : copies) tensor = to_autocast_dtype(tensor, device);
    return copies;
  };
  return next(MultiCall{to_autocast_dtype(call.x, device), cast(call.weights), cast(call.biases),
                        call.batch_invariant, call.plan});
}

}  // namespace torch_ops::ops::linear
