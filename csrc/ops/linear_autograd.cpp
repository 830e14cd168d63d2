// Gradients of linear, and autograd's rules for the form that writes into `out`.
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/linear.h"

namespace torch_ops::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool is_differentiated(const Tensor& tensor) {
  return (tensor.requires_grad() && at::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

bool is_differentiated(const LinearCall& call) {
  return is_differentiated(call.x) || is_differentiated(call.weight) ||
         (call.has_bias() && is_differentiated(*call.bias)) ||
         (call.has_residual() && is_differentiated(*call.residual));
}

Tensor dispatch_below_autograd(const LinearCall& call) {
  const at::AutoDispatchBelowADInplaceOrView below;
  return call.dispatch();
}

Tensor through_activation(Activation activation, const Tensor& grad, const Tensor& input) {
  switch (activation) {
    case Activation::kRelu:
      return at::threshold_backward(grad, input, 0);
    case Activation::kGelu:
      return at::gelu_backward(grad, input, "none");
    case Activation::kGeluTanh:
      return at::gelu_backward(grad, input, "tanh");
    case Activation::kSilu: {
      if (!at::GradMode::is_enabled()) return at::silu_backward(grad, input);
      const Tensor sigmoid = input.sigmoid();  // silu_backward has no derivative of its own.
      return grad * sigmoid * (1 + input * (1 - sigmoid));
    }
    case Activation::kNone:
      break;
  }
  return grad;
}

Tensor as_matrix(const Tensor& tensor) {
  c10::SymInt rows = 1;
  for (std::int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) rows *= tensor.sym_size(dim);
  return tensor.reshape_symint({rows, tensor.sym_size(-1)});
}

class LinearFunction : public torch::autograd::Function<LinearFunction> {
 public:
  // apply() finds the tensors among its own arguments, so they come beside the call.
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const std::optional<Tensor>& bias, const std::optional<Tensor>& residual,
                        const LinearCall* call) {
    Tensor result = dispatch_below_autograd(*call);
    // As in F.linear, an operand that no gradient needs is not kept alive.
    const Activation activation = call->parsed_activation();
    const auto kept_if = [&](bool needed, const Tensor& tensor) {
      return needed || activation != Activation::kNone ? tensor : Tensor();
    };
    context->save_for_backward({kept_if(weight.requires_grad(), x),
                                kept_if(x.requires_grad(), weight),
                                kept_if(false, bias.value_or(Tensor()))});
    context->saved_data["activation"] = static_cast<std::int64_t>(activation);
    context->saved_data["dtype"] = x.scalar_type();
    context->saved_data["has_bias"] = call->has_bias();
    context->saved_data["has_residual"] = residual && residual->defined();
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& x = saved[0];
    const Tensor& weight = saved[1];
    const auto activation = static_cast<Activation>(context->saved_data["activation"].toInt());
    const at::ScalarType dtype = context->saved_data["dtype"].toScalarType();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

    Tensor grad = grads[0];
    if (activation != Activation::kNone) {
      // The activation's input was never stored; that is the point of fusing it.
      const at::ScalarType wide = at::toOpMathType(dtype);
      const Tensor input = LinearCall{x, weight, saved[2], {}, {}, wide, false, {}}.dispatch();
      grad = through_activation(activation, grad.to(wide), input);
    }
    grad = grad.to(dtype);

    variable_list result(5);
    if (context->needs_input_grad(0)) result[0] = grad.matmul(weight);
    if (context->needs_input_grad(1)) result[1] = as_matrix(grad).t().mm(as_matrix(x));
    // needs_input_grad counts only the tensors that were given.
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      result[2] = as_matrix(grad).sum(0);
    }
    if (context->saved_data["has_residual"].toBool()) result[3] = grads[0];
    return result;
  }
};

Tensor linear_autograd(const LinearCall& call) {
  if (!is_differentiated(call)) return dispatch_below_autograd(call);
  return LinearFunction::apply(call.x, call.weight, call.bias, call.residual, &call);
}

void linear_out_autograd(const LinearCall& call, const Tensor& out) {
  TORCH_CHECK(!is_differentiated(call) && !is_differentiated(out),
              "linear: out= does not support automatic differentiation, but an argument requires "
              "grad. Leave out= away, or use torch.no_grad().");
  const at::AutoDispatchBelowAutograd below;
  call.dispatch_out(out);
}

void linear_out_counting_the_write(const LinearCall& call, const Tensor& out) {
  TORCH_CHECK(!out.is_inference() || c10::InferenceMode::is_enabled(),
              "linear: out is an inference tensor, which can be written only in inference mode");
  const at::AutoDispatchBelowADInplaceOrView below;
  call.dispatch_out(out);
  torch::autograd::impl::bump_version(out);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  library.impl("linear", TORCH_FN(with_linear_signature<linear_autograd>));
  library.impl("linear_out", TORCH_FN(with_linear_out_signature<linear_out_autograd>));
}

TORCH_LIBRARY_IMPL(torch_ops, ADInplaceOrView, library) {
  library.impl("linear_out", TORCH_FN(with_linear_out_signature<linear_out_counting_the_write>));
}

}  // namespace torch_ops::ops
