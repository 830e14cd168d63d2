// AOTInductor's runtime reads a dtype argument by another numbering than its compiler wrote it in.
// So the Inductor pass puts this form, which needs none, in place of out_dtype=torch.float32.

#include "ops/blas1/call.h"

namespace torch_ops::ops::blas1 {
namespace {

struct Float32Call : DotCall {
  static constexpr Schema kSchema{"_dot_float32", DotCall::kSchema.arguments, "Tensor"};
};

Tensor dot_float32(const DotCall& call) { return dispatch(DotCall{call.x, call.y, at::kFloat}); }

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) { define<Float32Call>(library); }

TORCH_LIBRARY_IMPL(torch_ops, CompositeExplicitAutograd, library) {
  implement<Float32Call, dot_float32>(library);
}

}  // namespace torch_ops::ops::blas1
