// Defines the sparse operators, and gives them their results' shapes.
#include <ATen/ops/empty.h>

#include "ops/sparse/call.h"

namespace torch_ops::ops::sparse {
namespace {

Tensor product_meta(const SparseCall& call) {
  const at::SymDimVector shape = call.check();
  return at::empty_symint(shape, call.x.options());
}

void product_out_meta(const SparseCall& call, const Tensor& out) { call.check(&out); }

Tensor sampled_meta(const SampledCall& call) { return call.empty_result(); }

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_with_out<SpmvCall>(library);
  define_with_out<SpmmCall>(library);
  define<SampledCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  implement_products<product_meta, product_out_meta>(library);
  implement<SampledCall, sampled_meta>(library);
}

}  // namespace torch_ops::ops::sparse
