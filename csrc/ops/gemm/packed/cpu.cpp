// The packed operators on the CPU, all in slices.
#include <torch/library.h>

#include "ops/gemm/linear/meta.h"
#include "ops/gemm/packed/slices.h"

namespace torch_ops::ops::linear {
namespace {

Tensor sliced_result(const PackedCall& call) {
  Tensor out = empty_result(call);
  multiply_in_slices(call, out);
  return out;
}

Tensor packed_cpu(const PackedCall& call) {
  call.check();
  return sliced_result(call);
}

void packed_out_cpu(const PackedCall& call, const Tensor& out) {
  call.check(&out);
  out.copy_(sliced_result(call));
}

Tensor packed_gated_cpu(const PackedGatedCall& call) {
  call.check();
  Tensor out = empty_result(call.gate());
  multiply_in_slices(call, out);
  return out;
}

std::vector<Tensor> packed_multi_cpu(const PackedMultiCall& call) {
  call.check();
  return map_layers(call, sliced_result);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  implement<PackedCall, packed_cpu, packed_out_cpu>(library);
  implement<PackedGatedCall, packed_gated_cpu>(library);
  implement<PackedMultiCall, packed_multi_cpu>(library);
  implement<TransposedCall, transposed_product>(library);
}

}  // namespace torch_ops::ops::linear
