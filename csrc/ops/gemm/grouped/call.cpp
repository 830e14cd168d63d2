#include "ops/gemm/grouped/call.h"

#include <ATen/ops/empty.h>

#include <cmath>
#include <limits>

namespace torch_ops::ops::grouped {
namespace {

class GroupedChecks : public linear::LinearChecks {
 public:
  GroupedChecks(const char* op, const Tensor& x) : LinearChecks(op, x) {
    TORCH_CHECK(x.dim() == 2, op, ": expected x of shape [rows, in], got ", x.sym_sizes());
  }

  void stack(const char* name, Stack stack) const {
    on_lead_device(name, stack.data);
    if (stack.is_packed()) {
      linear::check_format_count(op(), stack.format, 1);
      linear::check_packed_weight(op(), name, stack.data, stack.format, /*is_stack=*/true);
      return;
    }
    TORCH_CHECK(stack.data.dim() == 3, op(), ": expected ", name,
                " of shape [groups, out, in], got ", stack.data.sym_sizes());
    has_lead_device_and_dtype(name, stack.data);
  }

  void stack_for_x(const char* name, Stack stack) const {
    this->stack(name, stack);
    TORCH_CHECK(expect_equal(lead().sym_size(1), stack.columns()), op(), ": x has ",
                lead().sym_size(1), " columns but ", name, " has ", stack.columns(), ". ", name,
                " is [groups, out, in], a stack of nn.Linear's weights.");
  }

  void stack_bias(const char* name, const std::optional<Tensor>& bias, Stack stack) const {
    if (!is_given(bias)) return;
    like_lead(name, *bias);
    shape(name, *bias, {stack.groups(), stack.rows()});
  }

  void integers(const char* name, const Tensor& tensor) const {
    on_lead_device(name, tensor);
    check_index_dtype(op(), name, tensor.scalar_type());
  }

  void offsets(const Tensor& offsets, const c10::SymInt& groups) const {
    integers("offsets", offsets);
    TORCH_CHECK(offsets.dim() == 1 && expect_equal(offsets.sym_size(0), groups), op(),
                ": expected offsets of shape [", groups, "], each group's end row, got ",
                offsets.sym_sizes());
  }

  void grouped_plan(std::optional<std::string_view> name) const {
    if (name != kPortablePlan) plan(name);
  }
};

}  // namespace

Tensor GroupedCall::empty_result() const {
  return at::empty_symint({x.sym_size(0), stack().rows()}, x.options());
}

void GroupedCall::check() const {
  const GroupedChecks checks(kName, x);
  checks.stack_for_x("weights", stack());
  checks.offsets(offsets, stack().groups());
  checks.stack_bias("bias", bias, stack());
  checks.grouped_plan(plan);
}

std::optional<std::string_view> ExpertsCall::gate_up_plan() const {
  return plan ? plan->substr(0, plan->find(',')) : plan;
}

std::optional<std::string_view> ExpertsCall::down_plan() const {
  return plan ? plan->substr(plan->find(',') + 1) : plan;
}

Activation ExpertsCall::parsed_activation() const {
  return parse_activation(activation.value_or("")).value_or(Activation::kNone);
}

Tensor ExpertsCall::empty_result() const { return at::empty_symint(x.sym_sizes(), x.options()); }

void ExpertsCall::check() const {
  const GroupedChecks checks(kName, x);
  const Stack first = gate_up_stack();
  const Stack second = down_stack();
  checks.stack_for_x("gate_up", first);
  checks.stack("down", second);
  TORCH_CHECK(expect_equal(second.groups(), first.groups()) &&
                  expect_equal(second.rows(), first.columns()) &&
                  expect_equal(2 * second.columns(), first.rows()),
              kName, ": expected gate_up of shape [E, 2I, H] and down of shape [E, H, I], got [",
              first.groups(), ", ", first.rows(), ", ", first.columns(), "] and [", second.groups(),
              ", ", second.rows(), ", ", second.columns(), "]");
  checks.integers("indices", indices);
  TORCH_CHECK(indices.dim() == 2 && expect_equal(indices.sym_size(0), x.sym_size(0)), kName,
              ": expected indices of shape [", x.sym_size(0), ", k], got ", indices.sym_sizes());
  checks.on_lead_device("routing_weights", routing_weights);
  checks.shape("routing_weights", routing_weights, indices.sym_sizes());
  check_supported(kName, "routing_weights", routing_weights.scalar_type());
  checks.stack_bias("gate_up_bias", gate_up_bias, first);
  checks.stack_bias("down_bias", down_bias, second);
  if (is_given(residual)) checks.like_result("residual", *residual, x.sym_sizes(), x.scalar_type());
  TORCH_CHECK(!activation || is_clamped() || parse_activation(*activation), kName,
              ": expected activation to be None, 'relu', 'gelu', 'gelu_tanh', 'silu' or '",
              kClampedGate, "', got '", *activation, "'");
  TORCH_CHECK(static_cast<float>(limit) > 0 &&
                  (std::isinf(limit) || limit <= std::numeric_limits<float>::max()),
              kName, ": expected a positive limit that float32 can hold, got ", limit);
  checks.grouped_plan(gate_up_plan());
  checks.grouped_plan(down_plan());
}

Tensor TransposedCall::empty_result() const {
  return at::empty_symint({grad.sym_size(0), Stack{weights, format}.columns()}, grad.options());
}

void TransposedCall::check() const {
  const GroupedChecks checks(kName, grad);
  linear::check_format_count(kName, format, 1);
  const Stack stack{weights, format};
  checks.stack("weights", stack);
  checks.shape("grad", grad, {grad.sym_size(0), stack.rows()});
  checks.offsets(offsets, stack.groups());
}

Tensor OuterCall::empty_result() const {
  return at::empty_symint({offsets.sym_size(0), left.sym_size(1), right.sym_size(1)},
                          left.options());
}

void OuterCall::check() const {
  const GroupedChecks checks(kName, left);
  checks.like_lead("right", right);
  TORCH_CHECK(right.dim() == 2 && expect_equal(right.sym_size(0), left.sym_size(0)), kName,
              ": expected right of shape [", left.sym_size(0), ", columns], got ",
              right.sym_sizes());
  checks.integers("offsets", offsets);
  checks.offsets(offsets, offsets.sym_numel());
}

std::tuple<Tensor, Tensor> TopExpertsCall::empty_result() const {
  const auto empty = [&](at::ScalarType dtype) {
    return at::empty_symint({logits.sym_size(0), count}, logits.options().dtype(dtype));
  };
  return {empty(weights_dtype()), empty(at::kLong)};
}

void TopExpertsCall::check() const {
  const ArgumentChecks checks(kName, "logits", logits);
  TORCH_CHECK(logits.dim() == 2 && count >= 0 && logits.sym_size(1) >= count, kName,
              ": expected logits of shape [tokens, at least ", count, "], got ",
              logits.sym_sizes());
}

}  // namespace torch_ops::ops::grouped
