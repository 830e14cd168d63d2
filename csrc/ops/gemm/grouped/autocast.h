// Grouped calls as autocast passes them on. It leaves bytes, indices and routing weights alone.
#pragma once

#include "ops/binding/autocast.h"
#include "ops/gemm/grouped/call.h"

namespace torch_ops::ops::grouped {

template <class Next>
auto with_autocast(const GroupedCall& call, c10::DeviceType device, Next next) {
  const auto cast = [&](const auto& tensor) { return to_autocast_dtype(tensor, device); };
  return next(GroupedCall{cast(call.x), cast(call.weights), call.offsets, cast(call.bias),
                          call.batch_invariant, call.plan, call.format});
}

template <class Next>
auto with_autocast(const ExpertsCall& call, c10::DeviceType device, Next next) {
  const auto cast = [&](const auto& tensor) { return to_autocast_dtype(tensor, device); };
  return next(ExpertsCall{cast(call.x), cast(call.gate_up), cast(call.down), call.indices,
                          call.routing_weights, call.activation, call.batch_invariant,
                          cast(call.gate_up_bias), cast(call.down_bias), call.interleaved,
                          call.limit, cast(call.residual), call.plan, call.gate_up_format,
                          call.down_format});
}

}  // namespace torch_ops::ops::grouped
