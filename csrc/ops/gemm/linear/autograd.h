// Gradients of linear operators. What differs with the kind of weight is in a class like this:
//
//   struct Weight {
//     // Not aliases, since a grad_fn shows their names.
//     struct LinearFunction : LinearGradients<Weight> {};
//     struct GatedFunction : GatedGradients<Weight> {};
//     // Keeps what the backward pass needs besides the weight's tensor, and brings it back.
//     static void save(AutogradContext* context, const char* key, const Layer& layer);
//     Weight(AutogradContext* context, const char* key, const Tensor& saved);
//     // What an activation or a gate was applied to, for a forward pass that kept no slopes.
//     Tensor sums(const Tensor& x, const std::optional<Tensor>& bias) const;
//     Tensor input_gradient(const Tensor& grad) const;
//     static Tensor summed_input_gradient(const Weight& gate, const Tensor& gate_grad,
//                                         const Weight& up, const Tensor& up_grad);
//     // The result by PyTorch's own operators, not yet rounded. It is a factor of a gated layer's
//     // result if `is_factor`.
//     static Tensor by_pytorch(const Layer& layer, bool is_factor);
//   };
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/threshold_backward.h>

#include "ops/binding/differentiation.h"
#include "ops/gemm/linear/activation.h"
#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {

inline constexpr const char* kBackward = "linear's backward";

Tensor weight_gradient(const Tensor& grad, const Tensor& x);
// By PyTorch's own operators.
Tensor computed_in(at::ScalarType dtype, const LinearCall& call);

// The result of a forward pass, and then its slopes if it kept any: see SlopesCall.
using Results = const std::vector<Tensor>*;

inline Tensor slope_in(Results results, std::size_t layer) {
  return layer + 1 < results->size() ? results->at(layer + 1) : Tensor();
}

// A saved slope has no autograd history. So under create_graph the sums are computed again instead.
inline bool can_use(const Tensor& slope) { return slope.defined() && !at::GradMode::is_enabled(); }

// These Functions' forwards compute nothing, but are handed the result. So each of linear_multi's
// results can have a graph of its own, as if it came from a separate layer.
template <class Weight>
class LinearGradients : public torch::autograd::Function<typename Weight::LinearFunction> {
  static constexpr int kArguments = 6;

 public:
  // apply() tracks only the tensors among its own arguments, so they are passed beside the call.
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const std::optional<Tensor>& bias, const std::optional<Tensor>& residual,
                        const OneLayer auto* call, Results results) {
    // As in F.linear, an operand that no gradient needs is not kept alive.
    const Activation activation = call->parsed_activation();
    const auto kept_if = [&](bool needed, const Tensor& tensor) {
      return needed || activation != Activation::kNone ? tensor : Tensor();
    };
    context->save_for_backward({kept_if(weight.requires_grad(), x),
                                kept_if(x.requires_grad(), weight),
                                kept_if(false, bias.value_or(Tensor())), slope_in(results, 0)});
    context->saved_data["activation"] = static_cast<std::int64_t>(activation);
    Weight::save(context, "weight", *call);
    context->saved_data["dtype"] = x.scalar_type();
    context->saved_data["has_bias"] = call->has_bias();
    context->saved_data["has_residual"] = is_given(residual);
    return adopt_result(context, results->front());
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result(kArguments);
    if (!grads[0].defined()) return result;
    const variable_list saved = context->get_saved_variables();
    const Tensor& x = saved[0];
    const Weight weight(context, "weight", saved[1]);
    const auto activation = static_cast<Activation>(context->saved_data["activation"].toInt());
    const at::ScalarType dtype = context->saved_data["dtype"].toScalarType();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

    Tensor grad = readable_gradient(kBackward, grads[0]);
    if (const Tensor& slope = saved[3]; can_use(slope)) {
      // As in PyTorch, relu also stops a gradient that is not finite.
      grad =
          activation == Activation::kRelu ? at::threshold_backward(grad, slope, 0) : grad * slope;
    } else if (activation != Activation::kNone) {
      const Tensor sums = weight.sums(x, saved[2]);
      grad = through_activation(activation, grad.to(sums.scalar_type()), sums);
    }
    grad = grad.to(dtype);

    if (context->needs_input_grad(0)) result[0] = weight.input_gradient(grad);
    if (context->needs_input_grad(1)) result[1] = weight_gradient(grad, x);
    // needs_input_grad counts only the tensors that were given.
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      result[2] = as_matrix(grad).sum(0);
    }
    if (context->saved_data["has_residual"].toBool()) result[3] = grads[0];
    return result;
  }
};

template <class Weight>
class GatedGradients : public torch::autograd::Function<typename Weight::GatedFunction> {
  static constexpr int kArguments = 5;

 public:
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& gate_weight,
                        const Tensor& up_weight, const GatedLayer auto* call, Results results) {
    context->save_for_backward(
        {x, gate_weight, up_weight, slope_in(results, 0), slope_in(results, 1)});
    Weight::save(context, "gate", call->gate());
    Weight::save(context, "up", call->up());
    context->saved_data["activation"] = static_cast<std::int64_t>(call->gate().parsed_activation());
    return adopt_result(context, results->front());
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result(kArguments);
    if (!grads[0].defined()) return result;
    const variable_list saved = context->get_saved_variables();
    const Tensor& x = saved[0];
    const Weight gate_weight(context, "gate", saved[1]);
    const Weight up_weight(context, "up", saved[2]);
    const auto activation = static_cast<Activation>(context->saved_data["activation"].toInt());
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

    const auto [gate_grad, up_grad] = [&]() -> std::pair<Tensor, Tensor> {
      const Tensor grad = readable_gradient(kBackward, grads[0]);
      if (can_use(saved[3]) && activation == Activation::kRelu) {
        return {at::threshold_backward(grad * saved[3], saved[4], 0), grad * saved[4]};
      }
      if (can_use(saved[3])) return {grad * saved[3], grad * saved[4]};
      const Tensor gate = gate_weight.sums(x, {});
      const Tensor wide = grad.to(gate.scalar_type());
      return {
          through_activation(activation, wide * up_weight.sums(x, {}), gate).to(x.scalar_type()),
          (wide * activated(activation, gate)).to(x.scalar_type())};
    }();

    if (context->needs_input_grad(0)) {
      result[0] = Weight::summed_input_gradient(gate_weight, gate_grad, up_weight, up_grad);
    }
    if (context->needs_input_grad(1)) result[1] = weight_gradient(gate_grad, x);
    if (context->needs_input_grad(2)) result[2] = weight_gradient(up_grad, x);
    return result;
  }
};

template <OneLayer Call>
Tensor stand_in_for(const Call& call) {
  return stand_in_result(call, call.result_shape(), call.x.options().dtype(call.result_dtype()));
}

template <class Weight, OneLayer Call>
Tensor record(const Call& call, const std::vector<Tensor>& results) {
  return Weight::LinearFunction::apply(call.x, call.weight, call.bias, call.residual, &call,
                                       &results);
}

template <class Weight, GatedLayer Call>
Tensor record(const Call& call, const std::vector<Tensor>& results) {
  return Weight::GatedFunction::apply(call.x, call.gate_weight, call.up_weight, &call, &results);
}

// `layer` has the result's shape and dtype.
template <class Weight, class Call>
Tensor computed_with_history(const Call& call, const OneLayer auto& layer) {
  if (!saves_before_computing()) return record<Weight>(call, {dispatch_below_autograd(call)});
  call.check();
  const Tensor stand_in = record<Weight>(call, {stand_in_for(layer)});
  return with_history_of(stand_in, dispatch_below_autograd(call));
}

template <class Weight, OneLayer Call>
Tensor rounded_by_pytorch(const Call& call) {
  return Weight::by_pytorch(call, /*is_factor=*/false).to(call.result_dtype());
}

template <class Weight, OneLayer Call>
Tensor linear_autograd(const Call& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (is_left_to_pytorch(call)) return rounded_by_pytorch<Weight>(call);
  return computed_with_history<Weight>(call, call);
}

template <class Weight, GatedLayer Call>
Tensor gated_autograd(const Call& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (!is_left_to_pytorch(call)) return computed_with_history<Weight>(call, call.gate());
  const Tensor gate = Weight::by_pytorch(call.gate(), /*is_factor=*/true);
  return (gate * Weight::by_pytorch(call.up(), /*is_factor=*/true)).to(call.x.scalar_type());
}

template <class Weight, Siblings Call>
std::vector<Tensor> multi_autograd(const Call& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (is_left_to_pytorch(call)) {
    return map_layers(call, [](const auto& layer) { return rounded_by_pytorch<Weight>(layer); });
  }
  if (!saves_before_computing()) {
    std::vector<Tensor> results = dispatch_below_autograd(call);
    for (std::size_t i = 0; i < results.size(); ++i) {
      results[i] = record<Weight>(call.layer(i), {results[i]});
    }
    return results;
  }
  call.check();
  const std::vector<Tensor> stand_ins = map_layers(
      call, [](const auto& layer) { return record<Weight>(layer, {stand_in_for(layer)}); });
  std::vector<Tensor> results = dispatch_below_autograd(call);
  std::ranges::transform(stand_ins, results, results.begin(), with_history_of);
  return results;
}

}  // namespace torch_ops::ops::linear
