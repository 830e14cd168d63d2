// Gives linear operators their results' shapes.
#pragma once

#include <ATen/ops/empty.h>

#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {

template <OneLayer Call>
Tensor empty_result(const Call& call) {
  return at::empty_symint(call.result_shape(), call.x.options().dtype(call.result_dtype()));
}

template <OneLayer Call>
Tensor linear_meta(const Call& call) {
  call.check();
  return empty_result(call);
}

template <OneLayer Call>
void linear_out_meta(const Call& call, const Tensor& out) {
  call.check(&out);
}

template <GatedLayer Call>
Tensor gated_meta(const Call& call) {
  call.check();
  return empty_result(call.gate());
}

template <Siblings Call>
std::vector<Tensor> multi_meta(const Call& call) {
  call.check();
  return map_layers(call, [](const auto& layer) { return empty_result(layer); });
}

template <OneLayer Single, GatedLayer Gated, Siblings Multi>
void implement_meta(torch::Library& library) {
  implement<Single, linear_meta<Single>, linear_out_meta<Single>>(library);
  implement<Gated, gated_meta<Gated>>(library);
  implement<Multi, multi_meta<Multi>>(library);
}

}  // namespace torch_ops::ops::linear
