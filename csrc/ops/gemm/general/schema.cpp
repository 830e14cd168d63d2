// Defines gemm, and gives it its result's shape.
#include <ATen/ops/empty.h>

#include "ops/gemm/general/call.h"

namespace torch_ops::ops::gemm {
namespace {

Tensor gemm_meta(const GemmCall& call) {
  const at::SymDimVector shape = call.check();
  return at::empty_symint(shape, call.a.options());
}

void gemm_out_meta(const GemmCall& call, const Tensor& out) { call.check(&out); }

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) { define_with_out<GemmCall>(library); }

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  implement<GemmCall, gemm_meta, gemm_out_meta>(library);
}

}  // namespace torch_ops::ops::gemm
