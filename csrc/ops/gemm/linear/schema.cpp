// Defines the linear operators, and gives them their results' shapes.
#include <ATen/ops/empty.h>

#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {
namespace {

Tensor empty_result(const LinearCall& call) {
  return at::empty_symint(call.result_shape(), call.x.options().dtype(call.result_dtype()));
}

Tensor linear_meta(const LinearCall& call) {
  call.check();
  return empty_result(call);
}

void linear_out_meta(const LinearCall& call, const Tensor& out) { call.check(&out); }

Tensor gated_meta(const GatedCall& call) {
  call.check();
  return empty_result(call.gate());
}

std::vector<Tensor> multi_meta(const MultiCall& call) {
  call.check();
  return call.map_layers(empty_result);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_with_out<LinearCall>(library);
  define<GatedCall, MultiCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  implement<LinearCall, linear_meta, linear_out_meta>(library);
  implement<GatedCall, gated_meta>(library);
  implement<MultiCall, multi_meta>(library);
}

}  // namespace torch_ops::ops::linear
