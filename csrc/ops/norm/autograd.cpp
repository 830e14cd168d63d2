// rms_norm's gradients. Like PyTorch's rms_norm, it has no autocast rule.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>

#include "ops/binding/differentiation.h"
#include "ops/binding/storage_check.h"
#include "ops/norm/call.h"

namespace torch_ops::ops::norm {
namespace {

// Its forward computes nothing: it is handed the result, and only records the history.
class RmsNormFunction : public torch::autograd::Function<RmsNormFunction> {
  static constexpr const char* kBackward = "rms_norm's backward";

 public:
  static Tensor forward(AutogradContext* context, const Tensor& x,
                        const std::optional<Tensor>& weight,
                        const std::optional<Tensor>& /*residual*/, const RmsNormCall* call,
                        const Tensor* result) {
    if (x.requires_grad() || (call->has_weight() && weight->requires_grad())) {
      context->save_for_backward({x, weight.value_or(Tensor())});
    }
    context->saved_data["eps"] = call->eps_or_default();
    context->saved_data["weight_offset"] = call->weight_offset;
    context->saved_data["is_double"] = call->wide_dtype() == at::kDouble;
    context->saved_data["has_residual"] = call->has_residual();
    return adopt_result(context, *result);
  }

  // The engine rounds each gradient to its input's dtype.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result(5);
    if (!grads[0].defined()) return result;
    const Tensor grad = readable_gradient(kBackward, grads[0]);
    if (context->saved_data["has_residual"].toBool()) result[2] = grad;
    const variable_list saved = context->get_saved_variables();
    if (saved.empty()) return result;

    const Tensor& weight = saved[1];
    const at::ScalarType wide =
        context->saved_data["is_double"].toBool() ? at::kDouble : at::kFloat;
    check_storage(kBackward, "x", saved[0]);
    const Tensor x = saved[0].to(wide);
    const auto row_mean = [](const Tensor& terms) { return terms.mean(-1, /*keepdim=*/true); };
    const Tensor inverse_rms = (row_mean(x * x) + context->saved_data["eps"].toDouble()).rsqrt();
    const Tensor unit = x * inverse_rms;
    if (context->needs_input_grad(0)) {
      Tensor unit_grad = grad.to(wide);
      if (weight.defined()) {
        check_storage(kBackward, "weight", weight);
        unit_grad = unit_grad * (weight.to(wide) + context->saved_data["weight_offset"].toDouble());
      }
      result[0] = (unit_grad - unit * row_mean(unit_grad * unit)) * inverse_rms;
    }
    if (weight.defined() && context->needs_input_grad(1)) {
      result[1] = at::sum_to(grad * unit, weight.sym_sizes());
    }
    return result;
  }
};

Tensor rms_norm_autograd(const RmsNormCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (needs_pytorchs_operators(call)) {
    call.check();
    return call.by_pytorch();
  }
  const Tensor result = dispatch_below_autograd(call);
  return RmsNormFunction::apply(call.x, call.weight, call.residual, &call, &result);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  implement<RmsNormCall, rms_norm_autograd>(library);
}

}  // namespace torch_ops::ops::norm
