// gemm's gradients and its autocast rule, which is addmm's.
#include <ATen/autocast_mode.h>

#include "ops/differentiation.h"
#include "ops/gemm.h"

namespace torch_ops::ops {
namespace {

// It only attaches a gradient to a result that is already there.
class GemmFunction : public torch::autograd::Function<GemmFunction> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                        const std::optional<Tensor>& /*c*/, const GemmCall* call,
                        const Tensor* result) {
    context->save_for_backward(
        {b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor()});
    context->saved_data["alpha"] = call->alpha;
    context->saved_data["b_is_shared"] = b.dim() == 2;
    if (call->has_c()) context->saved_data["beta"] = call->beta;
    return *result;
  }

  // The engine sums each gradient over the dimensions along which its input was broadcast.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& a = saved[0];
    const Tensor& b = saved[1];
    const Tensor& grad = grads[0];
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::Scalar alpha = context->saved_data["alpha"].toScalar();
    const auto product = [&](const Tensor& left, const Tensor& right) {
      return GemmCall{left, right, std::nullopt, alpha, 0}.dispatch();
    };

    variable_list result(5);
    if (context->needs_input_grad(0)) result[0] = product(grad, b.mT());
    if (context->needs_input_grad(1)) {
      result[1] = context->saved_data["b_is_shared"].toBool()
                      ? product(as_matrix(a).t(), as_matrix(grad))
                      : product(a.mT(), grad);
    }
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
