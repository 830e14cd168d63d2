// gemm's gradients and its autocast rule, which is addmm's.
#include <ATen/autocast_mode.h>

#include "ops/differentiation.h"
#include "ops/gemm.h"

namespace torch_ops::ops {
namespace {

// alpha * left @ right, as the gradient of an operand of this shape. A batch dimension along which
// that was broadcast joins K, so that the sum over it is neither rounded nor ever in memory.
Tensor gradient_product(Tensor left, Tensor right, const at::Scalar& alpha,
                        c10::SymIntArrayRef shape) {
  const auto is_one = [](c10::SymIntArrayRef sizes, std::int64_t dim) {
    return -dim > std::ssize(sizes) || TORCH_GUARD_OR_FALSE(sizes.end()[dim].sym_eq(1));
  };
  for (std::int64_t dim = -3; -dim <= std::min(left.dim(), right.dim()); --dim) {
    if (!is_one(shape, dim) || is_one(left.sym_sizes(), dim)) continue;
    left = left.movedim(dim, -2).flatten(-2, -1).unsqueeze(dim);
    right = right.movedim(dim, -3).flatten(-3, -2).unsqueeze(dim);
  }
  return GemmCall{left, right, std::nullopt, alpha, 0}.dispatch();
}

// It only attaches a gradient to a result that is already there.
class GemmFunction : public torch::autograd::Function<GemmFunction> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                        const std::optional<Tensor>& /*c*/, const GemmCall* call,
                        const Tensor* result) {
    context->save_for_backward(
        {b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor()});
    context->saved_data["alpha"] = call->alpha;
    context->saved_data["a_shape"] = a.sym_sizes();
    context->saved_data["b_shape"] = b.sym_sizes();
    if (call->has_c()) context->saved_data["beta"] = call->beta;
    return *result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& a = saved[0];
    const Tensor& b = saved[1];
    const Tensor& grad = grads[0];
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::Scalar alpha = context->saved_data["alpha"].toScalar();
    const auto shape = [&](const char* name) { return context->saved_data[name].toSymIntVector(); };

    variable_list result(5);
    if (context->needs_input_grad(0)) {
      result[0] = gradient_product(grad, b.mT(), alpha, shape("a_shape"));
    }
    if (context->needs_input_grad(1)) {
      result[1] = gradient_product(a.mT(), grad, alpha, shape("b_shape"));
    }
    // The engine sums it down to c's shape.
    if (context->saved_data.count("beta") > 0 && context->needs_input_grad(2)) {
      result[2] = grad.mul(context->saved_data["beta"].toScalar());
    }
    return result;
  }
};

Tensor gemm_autograd(const GemmCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (needs_pytorchs_operators(call)) {
    call.check();
    return call.by_pytorch().to(call.a.scalar_type());
  }
  const Tensor result = dispatch_below_autograd(call);
  return GemmFunction::apply(call.a, call.b, call.c, &call, &result);
}

template <c10::DeviceType kDevice>
Tensor gemm_autocast(const GemmCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard below(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const auto cast = [](const auto& tensor) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), tensor, kDevice);
  };
  return GemmCall{cast(call.a), cast(call.b), cast(call.c), call.alpha, call.beta}.dispatch();
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  library.impl("gemm", &with_gemm_signature<gemm_autograd>);
  library.impl("gemm_out", &with_gemm_out_signature<dispatch_out_undifferentiated<GemmCall>>);
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) {
  library.impl("gemm", &with_gemm_signature<gemm_autocast<c10::kCPU>>);
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) {
  library.impl("gemm", &with_gemm_signature<gemm_autocast<c10::kCUDA>>);
}

}  // namespace torch_ops::ops
