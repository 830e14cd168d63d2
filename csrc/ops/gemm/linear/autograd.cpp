// Gradients of the linear operators.
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>
#include <torch/library.h>

#include "ops/binding/differentiation.h"
#include "ops/binding/storage_check.h"
#include "ops/gemm/linear/call.h"
#include "torch_ops/core/gemm/cublaslt_split_k.h"

namespace torch_ops::ops::linear {
namespace {

constexpr const char* kBackward = "linear's backward";

Tensor activated(Activation activation, const Tensor& input) {
  switch (activation) {
    case Activation::kRelu:
      return input.relu();
    case Activation::kGelu:
      return at::gelu(input, "none");
    case Activation::kGeluTanh:
      return at::gelu(input, "tanh");
    case Activation::kSilu:
      return at::silu(input);
    case Activation::kNone:
      break;
  }
  return input;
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

// What an activation or a gate was applied to. It was never stored; that is the point of fusing.
Tensor recomputed_sums(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias) {
  const at::ScalarType wide = at::toOpMathType(x.scalar_type());
  return dispatch(LinearCall{x, weight, bias, {}, {}, wide, false, {}});
}

// left @ right. PyTorch's own product could drop terms: see cublaslt_split_k.h.
Tensor gradient_matmul(const Tensor& left, const Tensor& right) {
  return dispatch(LinearCall{left, right.t(), kNoTensor, {}, kNoTensor, {}, false, {}});
}

Tensor weight_gradient(const Tensor& grad, const Tensor& x) {
  check_storage(kBackward, "x", x);
  return gradient_matmul(as_matrix(grad).t(), as_matrix(x));
}

// These functions compute nothing in their forward. So each of linear_multi's results can have a
// graph of its own, as if it came from a separate layer.
class LinearFunction : public torch::autograd::Function<LinearFunction> {
  static constexpr int kArguments = 6;

 public:
  // apply() finds the tensors among its own arguments, so they come beside the call.
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const std::optional<Tensor>& bias, const std::optional<Tensor>& residual,
                        const LinearCall* call, const Tensor* result) {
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
    return adopt_result(context, *result);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result(kArguments);
    if (!grads[0].defined()) return result;
    const variable_list saved = context->get_saved_variables();
    const Tensor& x = saved[0];
    const Tensor& weight = saved[1];
    const auto activation = static_cast<Activation>(context->saved_data["activation"].toInt());
    const at::ScalarType dtype = context->saved_data["dtype"].toScalarType();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

    Tensor grad = readable_gradient(kBackward, grads[0]);
    if (activation != Activation::kNone) {
      const Tensor sums = recomputed_sums(x, weight, saved[2]);
      grad = through_activation(activation, grad.to(sums.scalar_type()), sums);
    }
    grad = grad.to(dtype);

    if (context->needs_input_grad(0)) result[0] = gradient_matmul(grad, weight);
    if (context->needs_input_grad(1)) result[1] = weight_gradient(grad, x);
    // needs_input_grad counts only the tensors that were given.
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      result[2] = as_matrix(grad).sum(0);
    }
    if (context->saved_data["has_residual"].toBool()) result[3] = grads[0];
    return result;
  }
};

class GatedFunction : public torch::autograd::Function<GatedFunction> {
  static constexpr int kArguments = 5;

 public:
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& gate_weight,
                        const Tensor& up_weight, const GatedCall* call, const Tensor* result) {
    context->save_for_backward({x, gate_weight, up_weight});
    context->saved_data["activation"] = static_cast<std::int64_t>(call->gate().parsed_activation());
    return adopt_result(context, *result);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result(kArguments);
    if (!grads[0].defined()) return result;
    const variable_list saved = context->get_saved_variables();
    const Tensor& x = saved[0];
    const auto activation = static_cast<Activation>(context->saved_data["activation"].toInt());
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

    const Tensor gate = recomputed_sums(x, saved[1], {});
    const Tensor grad = readable_gradient(kBackward, grads[0]).to(gate.scalar_type());
    const Tensor gate_grad =
        through_activation(activation, grad * recomputed_sums(x, saved[2], {}), gate)
            .to(x.scalar_type());
    const Tensor up_grad = (grad * activated(activation, gate)).to(x.scalar_type());

    if (context->needs_input_grad(0)) {
      result[0] = gradient_matmul(gate_grad, saved[1]) + gradient_matmul(up_grad, saved[2]);
    }
    if (context->needs_input_grad(1)) result[1] = weight_gradient(gate_grad, x);
    if (context->needs_input_grad(2)) result[2] = weight_gradient(up_grad, x);
    return result;
  }
};

template <class Call>
bool is_left_to_pytorch(const Call& call) {
  if (!needs_pytorchs_operators(call)) return false;
  call.check();
  TORCH_CHECK(!call.batch_invariant && !call.plan, Call::kName,
              ": forward-mode and torch.func derivatives run on PyTorch's kernels, so they take "
              "neither batch_invariant=True nor a plan");
  return true;
}

Tensor computed_in(at::ScalarType dtype, const LinearCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor bias = call.has_bias() ? call.bias->to(dtype) : Tensor();
  const Tensor result = activated(call.parsed_activation(),
                                  at::linear(call.x.to(dtype), call.weight.to(dtype), bias));
  return call.has_residual() ? result + *call.residual : result;
}

// The product sums over K, and its derivatives over M and N.
bool pytorch_may_drop_terms(const LinearCall& call) {
  if (!call.x.is_cuda()) return false;
  const std::array lengths{as_matrix(call.x).sym_size(0), call.weight.sym_size(0),
                           call.weight.sym_size(1)};
  return std::ranges::any_of(lengths, [](const c10::SymInt& length) {
    const std::optional<std::int64_t> known = length.maybe_as_int();
    return !known || cublaslt::may_drop_terms(*known);
  });
}

// The wide product forgoes the tensor cores. It is for an epilogue, so that the result is rounded
// once, and for lengths at which the 16-bit one cannot be trusted.
Tensor by_pytorch(const LinearCall& call) {
  const at::ScalarType dtype = call.result_dtype();
  const bool widens = call.activation || call.has_residual() || pytorch_may_drop_terms(call);
  return computed_in(widens ? at::toOpMathType(dtype) : dtype, call).to(dtype);
}

Tensor stand_in_for(const LinearCall& call) {
  return stand_in_result(call, call.result_shape(), call.x.options().dtype(call.result_dtype()));
}

Tensor record(const LinearCall& call, const Tensor& result) {
  return LinearFunction::apply(call.x, call.weight, call.bias, call.residual, &call, &result);
}

Tensor record(const GatedCall& call, const Tensor& result) {
  return GatedFunction::apply(call.x, call.gate_weight, call.up_weight, &call, &result);
}

// `layer` has the result's shape and dtype.
template <class Call>
Tensor computed_with_history(const Call& call, const LinearCall& layer) {
  if (!saves_before_computing()) return record(call, dispatch_below_autograd(call));
  call.check();
  const Tensor stand_in = record(call, stand_in_for(layer));
  return with_history_of(stand_in, dispatch_below_autograd(call));
}

Tensor linear_autograd(const LinearCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  return is_left_to_pytorch(call) ? by_pytorch(call) : computed_with_history(call, call);
}

Tensor gated_autograd(const GatedCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (!is_left_to_pytorch(call)) return computed_with_history(call, call.gate());
  const at::ScalarType wide = at::toOpMathType(call.x.scalar_type());
  return (computed_in(wide, call.gate()) * computed_in(wide, call.up())).to(call.x.scalar_type());
}

std::vector<Tensor> multi_autograd(const MultiCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (is_left_to_pytorch(call)) return call.map_layers(by_pytorch);
  if (!saves_before_computing()) {
    std::vector<Tensor> results = dispatch_below_autograd(call);
    for (std::size_t i = 0; i < results.size(); ++i) results[i] = record(call.layer(i), results[i]);
    return results;
  }
  call.check();
  const std::vector<Tensor> stand_ins =
      call.map_layers([](const LinearCall& layer) { return record(layer, stand_in_for(layer)); });
  std::vector<Tensor> results = dispatch_below_autograd(call);
  std::ranges::transform(stand_ins, results, results.begin(), with_history_of);
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  implement<LinearCall, linear_autograd, dispatch_out_undifferentiated<LinearCall>>(library);
  implement<GatedCall, gated_autograd>(library);
  implement<MultiCall, multi_autograd>(library);
}

}  // namespace torch_ops::ops::linear
