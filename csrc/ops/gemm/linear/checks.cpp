#include "ops/gemm/linear/checks.h"

#include "torch_ops/core/activation.h"
#include "torch_ops/core/error.h"
#include "torch_ops/core/gemm/plan.h"

namespace torch_ops::ops::linear {

LinearChecks::LinearChecks(const char* op, const Tensor& x) : ArgumentChecks(op, "x", x) {
  TORCH_CHECK(x.dim() >= 1, op, ": expected x of shape [..., in], got a scalar");
}

void LinearChecks::weight(ArgumentName name, const Tensor& weight) const {
  is_tensor(name, weight);
  TORCH_CHECK(weight.dim() == 2, op(), ": expected ", name_of(name), " of shape [out, in], got ",
              weight.sym_sizes());
  columns(name, weight.sym_sizes());
  has_lead_device_and_dtype(name, weight);
}

void LinearChecks::columns(ArgumentName name, c10::SymIntArrayRef weight_shape) const {
  const Tensor& x = lead();
  TORCH_CHECK(expect_equal(x.sym_size(-1), weight_shape[1]), op(), ": x has ", x.sym_size(-1),
              " columns but ", name_of(name), " has ", weight_shape[1], " (shapes ", x.sym_sizes(),
              " and ", weight_shape, "). ", name_of(name), " is [out, in], as in nn.Linear.");
}

void LinearChecks::bias(ArgumentName name, const Tensor& bias, const c10::SymInt& features) const {
  like_lead(name, bias);
  shape(name, bias, c10::SymIntArrayRef(&features, 1));
}

void LinearChecks::bias_count(std::size_t biases, std::size_t weights) const {
  TORCH_CHECK(biases == 0 || biases == weights, op(), ": expected a bias or None for each of the ",
              weights, " weights, got ", biases);
}

void LinearChecks::activation(std::optional<std::string_view> activation) const {
  if (!activation) return;
  TORCH_CHECK(parse_activation(*activation), op(),
              ": expected activation to be None, 'relu', 'gelu', 'gelu_tanh' or 'silu', got '",
              *activation, "'");
}

void LinearChecks::plan(std::optional<std::string_view> plan) const {
  if (!plan || *plan == kCpuPlan) return;
  try {
    parse_plan(*plan);
  } catch (const Error& error) {
    TORCH_CHECK(false, op(), ": ", error.what());
  }
  TORCH_CHECK(!lead().is_cpu(), op(), ": plan '", *plan, "' needs CUDA tensors, got x on the CPU");
}

}  // namespace torch_ops::ops::linear
