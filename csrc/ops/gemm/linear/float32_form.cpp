// AOTInductor's runtime reads a dtype argument by another numbering than its compiler wrote it in.
// So the Inductor pass puts this form, which needs none, in place of out_dtype=torch.float32.

#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {
namespace {

struct Float32Call : LinearCall {
  static constexpr Schema kSchema{"_linear_float32", LinearCall::kSchema.arguments, "Tensor"};
};

template <class... Out>
auto with_float32_result(LinearCall call, const Out&... out) {
  call.out_dtype = at::kFloat;
  return dispatch(call, out...);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) { define_with_out<Float32Call>(library); }

TORCH_LIBRARY_IMPL(torch_ops, CompositeExplicitAutograd, library) {
  implement<Float32Call, with_float32_result<>, with_float32_result<Tensor>>(library);
}

}  // namespace torch_ops::ops::linear
