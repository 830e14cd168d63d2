// Gradients of the grouped operators. Those of a grouped product are grouped products again, so
// they can be differentiated any number of times.
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "ops/binding/differentiation.h"
#include "ops/gemm/grouped/parts.h"
#include "ops/gemm/packed/call.h"

namespace torch_ops::ops::grouped {
namespace {

using NoAutocast = c10::impl::ExcludeDispatchKeyGuard;

Tensor product(const Tensor& x, Stack weights, const Tensor& offsets,
               const std::optional<Tensor>& bias = {}) {
  return dispatch(GroupedCall{x, weights.data, offsets, bias, false, {}, weights.format});
}

Tensor input_gradient(const Tensor& grad, Stack weights, const Tensor& offsets) {
  if (weights.is_packed())
    return dispatch(TransposedCall{grad, weights.data, offsets, weights.format});
  return product(grad, {weights.data.mT(), {}}, offsets);
}

// Each group's sum of its rows.
Tensor group_sums(const Tensor& rows, const Tensor& offsets) {
  // Eight columns, which the tensor cores can take.
  const Tensor ones = rows.new_ones_symint({rows.sym_size(0), 8});
  return dispatch(OuterCall{rows, ones, offsets}).select(2, 0);
}

// The saved tensors, which `names` lists in order. Raises if one's storage has been freed since.
variable_list saved_tensors(AutogradContext* context, const char* op,
                            std::initializer_list<const char*> names) {
  variable_list saved = context->get_saved_variables();
  for (const Tensor* tensor = saved.data(); const char* name : names) {
    if (tensor->defined()) check_storage(op, name, *tensor);
    ++tensor;
  }
  return saved;
}

// Which arguments need a gradient. needs_input_grad() counts only those that are defined tensors.
std::vector<bool> wanted_gradients(AutogradContext* context, const variable_list& arguments) {
  std::vector<bool> wanted;
  std::size_t edge = 0;
  for (const Tensor& each : arguments)
    wanted.push_back(each.defined() && context->needs_input_grad(edge++));
  return wanted;
}

struct GroupedFunction : torch::autograd::Function<GroupedFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weights,
                        const std::optional<Tensor>& bias, const GroupedCall* call) {
    context->save_for_backward({x, weights, bias.value_or(Tensor()), call->offsets});
    context->saved_data["format"] = call->format;
    return dispatch_below_autograd(*call);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast(c10::autocast_dispatch_keyset);
    const Tensor grad = readable_gradient("grouped_linear's backward", grads[0]);
    const variable_list saved =
        saved_tensors(context, "grouped_linear's backward", {"x", "weights", "bias", "offsets"});
    const std::vector<bool> wants = wanted_gradients(context, {saved[0], saved[1], saved[2]});
    const Tensor& offsets = saved[3];
    variable_list result(4);
    if (wants[0])
      result[0] =
          input_gradient(grad, {saved[1], context->saved_data["format"].toIntVector()}, offsets);
    if (wants[1]) result[1] = dispatch(OuterCall{grad, saved[0], offsets});
    if (wants[2]) result[2] = group_sums(grad, offsets);
    return result;
  }
};

struct TransposedFunction : torch::autograd::Function<TransposedFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& /*grad*/,
                        const TransposedCall* call) {
    context->save_for_backward({call->weights, call->offsets});
    context->saved_data["format"] = call->format;
    return dispatch_below_autograd(*call);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved =
        saved_tensors(context, "grouped_linear's backward", {"weights", "offsets"});
    return {product(grads[0], {saved[0], context->saved_data["format"].toIntVector()}, saved[1]),
            {}};
  }
};

struct OuterFunction : torch::autograd::Function<OuterFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& left, const Tensor& right,
                        const OuterCall* call) {
    context->save_for_backward({left, right, call->offsets});
    return dispatch_below_autograd(*call);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved =
        saved_tensors(context, "grouped_linear's backward", {"left", "right", "offsets"});
    variable_list result(3);
    if (context->needs_input_grad(0)) result[0] = product(saved[1], {grads[0], {}}, saved[2]);
    if (context->needs_input_grad(1))
      result[1] = input_gradient(saved[0], {grads[0], {}}, saved[2]);
    return result;
  }
};

// It keeps only its inputs, and computes the first product again.
struct ExpertsFunction : torch::autograd::Function<ExpertsFunction> {
  enum Argument : std::uint8_t {
    kX,
    kGateUp,
    kDown,
    kWeights,
    kGateUpBias,
    kDownBias,
    kResidual,
    kIndices
  };

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& gate_up,
                        const Tensor& down, const Tensor& weights,
                        const std::optional<Tensor>& gate_up_bias,
                        const std::optional<Tensor>& down_bias,
                        const std::optional<Tensor>& /*residual*/, const ExpertsCall* call) {
    context->save_for_backward({x, gate_up, down, weights, gate_up_bias.value_or(Tensor()),
                                down_bias.value_or(Tensor()), Tensor(), call->indices});
    const Gate::Options gate = Gate::Options::of(*call);
    context->saved_data["activation"] = static_cast<std::int64_t>(gate.activation);
    context->saved_data["is_interleaved"] = gate.is_interleaved;
    context->saved_data["limit"] = gate.limit;
    context->saved_data["has_residual"] = is_given(call->residual);
    context->saved_data["gate_up_format"] = call->gate_up_format;
    context->saved_data["down_format"] = call->down_format;
    return dispatch_below_autograd(*call);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast(c10::autocast_dispatch_keyset);
    const Tensor grad = readable_gradient("experts's backward", grads[0]);
    auto& data = context->saved_data;
    const variable_list saved = saved_tensors(context, "experts's backward",
                                              {"x", "gate_up", "down", "routing_weights",
                                               "gate_up_bias", "down_bias", "residual", "indices"});
    const std::vector<bool> wants =
        wanted_gradients(context, {saved.begin(), saved.begin() + kResidual});
    const std::vector<std::int64_t> formats[] = {data["gate_up_format"].toIntVector(),
                                                 data["down_format"].toIntVector()};
    const Stack gate_up{saved[kGateUp], formats[0]};
    const Stack down{saved[kDown], formats[1]};
    const at::ScalarType dtype = grad.scalar_type();
    const at::ScalarType wide = at::toOpMathType(dtype);

    const SortedPairs pairs(saved[kIndices], gate_up.groups());
    const Tensor& offsets = pairs.offsets;
    const auto by_pair = [&](const Tensor& rows) {
      return rows.index_select(0, pairs.pair_rows.flatten())
          .unflatten_symint(0, pairs.pair_rows.sym_sizes());
    };
    const Tensor x = saved[kX].index_select(0, pairs.row_tokens);
    const Gate gate({static_cast<Activation>(data["activation"].toInt()),
                     data["is_interleaved"].toBool(), data["limit"].toOptional<double>()},
                    product(x, gate_up, offsets, saved[kGateUpBias]), /*is_differentiable=*/true);
    const Tensor hidden = gate.result();
    const Tensor row_weights = at::where(pairs.is_valid, saved[kWeights].to(wide), 0)
                                   .flatten()
                                   .index_select(0, pairs.row_pairs)
                                   .unsqueeze(1);
    const Tensor row_grad = grad.index_select(0, pairs.row_tokens);
    // One product of the unweighted gradient serves both the hidden rows and the routing weights.
    // But float16 could overflow in it where the weighted gradient does not.
    const bool weighs_first = dtype == at::kHalf;
    const Tensor weighted_grad =
        weighs_first || wants[kDownBias] ? (row_grad * row_weights).to(dtype) : Tensor();
    const Tensor hidden_grad =
        input_gradient(weighs_first ? weighted_grad : row_grad, down, offsets);

    variable_list result(kIndices + 1);
    if (data["has_residual"].toBool()) result[kResidual] = grad;
    if (wants[kDown]) {
      result[kDown] =
          weighs_first ? dispatch(OuterCall{weighted_grad, hidden.to(dtype), offsets})
                       : dispatch(OuterCall{row_grad, (hidden * row_weights).to(dtype), offsets});
    }
    if (wants[kDownBias]) result[kDownBias] = group_sums(weighted_grad, offsets);
    if (wants[kWeights] && weighs_first) {
      const Tensor rows = product(hidden.to(dtype), down, offsets, saved[kDownBias]);
      result[kWeights] = by_pair((rows.to(wide) * row_grad).sum(1));
    } else if (wants[kWeights]) {
      Tensor dots = (hidden * hidden_grad).sum(1);
      if (const Tensor& bias = saved[kDownBias]; bias.defined()) {
        dots = dots + product(row_grad, {bias.unsqueeze(1), {}}, offsets).squeeze(1);
      }
      result[kWeights] = by_pair(dots);
    }
    if (!wants[kX] && !wants[kGateUp] && !wants[kGateUpBias]) return result;
    const Tensor sums_grad =
        gate.sums_gradient(weighs_first ? hidden_grad : hidden_grad * row_weights).to(dtype);
    if (wants[kX]) result[kX] = by_pair(input_gradient(sums_grad, gate_up, offsets)).sum(1);
    if (wants[kGateUp]) result[kGateUp] = dispatch(OuterCall{sums_grad, x, offsets});
    if (wants[kGateUpBias]) result[kGateUpBias] = group_sums(sums_grad, offsets);
    return result;
  }
};

// For forward mode and torch.func. Every group multiplies all rows, and keeps its own.
Tensor grouped_by_pytorch(const GroupedCall& call) {
  const NoAutocast no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType wide = at::toOpMathType(call.x.scalar_type());
  const Tensor ends = sound_offsets(call.offsets, call.x.sym_size(0));
  const Tensor rows = at::arange(call.x.sym_size(0), ends.options()).unsqueeze(1);
  const Tensor row_groups = (rows >= ends).sum(1, /*keepdim=*/true);
  Tensor total = call.x.new_zeros_symint({call.x.sym_size(0), call.stack().rows()}, wide);
  for (std::int64_t group = 0; group < call.stack().groups(); ++group) {
    const Tensor matrix = call.weights.select(0, group);
    const Tensor weight = call.stack().is_packed()
                              ? dispatch(linear::UnpackCall{matrix, call.format, wide})
                              : matrix.to(wide);
    const Tensor bias = is_given(call.bias) ? call.bias->select(0, group).to(wide) : Tensor();
    const Tensor is_own = row_groups == group;
    total =
        at::where(is_own, at::linear(at::where(is_own, call.x.to(wide), 0), weight, bias), total);
  }
  return total.to(call.x.scalar_type());
}

Tensor grouped_autograd(const GroupedCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (is_left_to_pytorch(call)) return grouped_by_pytorch(call);
  return GroupedFunction::apply(call.x, call.weights, call.bias, &call);
}

Tensor experts_autograd(const ExpertsCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (is_left_to_pytorch(call)) return experts_by_parts(call, /*is_differentiable=*/true);
  return ExpertsFunction::apply(call.x, call.gate_up, call.down, call.routing_weights,
                                call.gate_up_bias, call.down_bias, call.residual, &call);
}

Tensor transposed_autograd(const TransposedCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  return TransposedFunction::apply(call.grad, &call);
}

Tensor outer_autograd(const OuterCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  return OuterFunction::apply(call.left, call.right, &call);
}

std::tuple<Tensor, Tensor> top_experts_autograd(const TopExpertsCall& call) {
  if (!is_differentiated(call.logits)) return dispatch_below_autograd(call);
  call.check();
  return top_experts_by_sorting(call);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  implement<GroupedCall, grouped_autograd>(library);
  implement<ExpertsCall, experts_autograd>(library);
  implement<TransposedCall, transposed_autograd>(library);
  implement<OuterCall, outer_autograd>(library);
  implement<TopExpertsCall, top_experts_autograd>(library);
}

}  // namespace torch_ops::ops::grouped
