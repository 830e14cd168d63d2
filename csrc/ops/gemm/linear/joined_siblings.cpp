// Each sibling keeps a node of its own, so that it can be differentiated apart from the others.
// Instead of x's gradient, that node sends its two factors on to one that they share:
//
//   grad 0 --> Sibling --(grad 0, weight 0)--+
//                                            +--> Join --> the sum of grad @ weight
//   grad 1 --> Sibling --(grad 1, weight 1)--+
//
// The factors travel as the gradients of the Join's outputs, which are stand-ins. So the Join saves
// no tensors, and can run again when another sibling is differentiated later.
#include "ops/gemm/linear/joined_siblings.h"

#include "ops/gemm/linear/autograd.h"
#include "ops/gemm/linear/training.h"

namespace torch_ops::ops::linear {
namespace {

struct Join : torch::autograd::Function<Join> {
  static variable_list forward(AutogradContext* context, const Tensor& /*x*/,
                               const MultiCall* call) {
    const at::TensorList weights = call->weights;
    context->set_materialize_grads(false);
    variable_list stand_ins;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      stand_ins.push_back(stand_in_for(call->layer(i)));
      stand_ins.push_back(stand_in_result(*call, weights[i].sym_sizes(), weights[i].options()));
    }
    return stand_ins;
  }

  static variable_list backward(AutogradContext* context, const variable_list& factors) {
    variable_list grads;
    variable_list weights;
    for (std::size_t i = 0; i < factors.size(); i += 2) {
      if (!factors[i].defined()) continue;
      grads.push_back(factors[i]);
      weights.push_back(factors[i + 1]);
    }
    variable_list result(2);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    if (context->needs_input_grad(0) && !grads.empty()) {
      result[0] = summed_input_gradient(grads, weights);
    }
    return result;
  }
};

struct Sibling : torch::autograd::Function<Sibling> {
  static constexpr int kArguments = 6;

  static Tensor forward(AutogradContext* context, const Tensor& /*for_grad*/,
                        const Tensor& /*for_weight*/, const Tensor& weight,
                        const std::optional<Tensor>& /*bias*/, const LinearCall* layer,
                        const Tensor* result) {
    context->save_for_backward({weight.requires_grad() ? layer->x : Tensor(), weight});
    context->saved_data["has_bias"] = layer->has_bias();
    return adopt_result(context, *result);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result(kArguments);
    if (!grads[0].defined()) return result;
    const variable_list saved = context->get_saved_variables();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor& grad = result[0] = readable_gradient(kBackward, grads[0]);
    // The Join reads the weight after the weight's gradient has arrived. A hook that was registered
    // since the forward pass may have changed it by then.
    result[1] = may_change_with_its_gradient(saved[1]) ? saved[1].clone() : saved[1];
    if (context->needs_input_grad(2)) result[2] = weight_gradient(grad, saved[0]);
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(3)) {
      result[3] = as_matrix(grad).sum(0);
    }
    return result;
  }
};

}  // namespace

std::vector<Tensor> joined_siblings(const MultiCall& call) {
  call.check();
  const variable_list joined = Join::apply(call.x, &call);
  std::vector<Tensor> stand_ins;
  for (std::size_t i = 0; i < call.weights.size(); ++i) {
    const LinearCall layer = call.layer(i);
    const Tensor result = stand_in_for(layer);
    stand_ins.push_back(Sibling::apply(joined[2 * i], joined[2 * i + 1], layer.weight, layer.bias,
                                       &layer, &result));
  }
  std::vector<Tensor> results = dispatch_below_autograd(call);
  std::ranges::transform(stand_ins, results, results.begin(), with_history_of);
  return results;
}

}  // namespace torch_ops::ops::linear
