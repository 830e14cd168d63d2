// Packed calls as autocast passes them on: cast like the dense ones, which leaves bytes alone.
#pragma once

#include "ops/gemm/linear/autocast.h"
#include "ops/gemm/packed/call.h"

namespace torch_ops::ops::linear {

template <class Next>
auto with_autocast(const PackedCall& call, c10::DeviceType device, Next next) {
  return with_autocast(call.without_format(), device, [&](const LinearCall& cast) {
    return next(PackedCall{cast.x, call.weight, call.format, cast.bias, call.activation,
                           cast.residual, cast.out_dtype, call.batch_invariant, call.plan,
                           call.quantize_x});
  });
}

template <class Next>
auto with_autocast(const PackedGatedCall& call, c10::DeviceType device, Next next) {
  return next(PackedGatedCall{to_autocast_dtype(call.x, device), call.gate_weight, call.up_weight,
                              call.formats, call.activation, call.batch_invariant, call.plan,
                              call.quantize_x});
}

template <class Next>
auto with_autocast(const PackedMultiCall& call, c10::DeviceType device, Next next) {
  return with_autocast(call.without_format(), device, [&](const MultiCall& cast) {
    return next(PackedMultiCall{cast.x, call.weights, call.formats, cast.biases,
                                call.batch_invariant, call.plan, call.quantize_x});
  });
}

}  // namespace torch_ops::ops::linear
