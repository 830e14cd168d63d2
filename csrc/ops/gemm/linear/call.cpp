#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {

at::SymDimVector LinearCall::result_shape() const {
  at::SymDimVector shape(x.sym_sizes());
  shape.back() = weight.sym_size(0);
  return shape;
}

Activation LinearCall::parsed_activation() const {
  return parse_activation(activation.value_or("")).value_or(Activation::kNone);
}

void LinearCall::check(const Tensor* out) const {
  const LinearChecks checks(kName, x);
  checks.weight("weight", weight);
  checks.result_dtype(result_dtype());
  if (has_bias()) checks.bias("bias", *bias, weight);
  if (has_residual()) checks.like_result("residual", *residual, result_shape(), result_dtype());
  if (out != nullptr) {
    checks.like_result("out", *out, result_shape(), result_dtype());
    checks.writable("out", *out);
  }
  checks.activation(activation);
  checks.plan(plan);
}

void GatedCall::check() const {
  const LinearChecks checks(kName, x);
  checks.weight("gate_weight", gate_weight);
  checks.weight("up_weight", up_weight);
  checks.shape("up_weight", up_weight, gate_weight.sym_sizes());
  checks.activation(activation);
  checks.plan(plan);
}

void MultiCall::check() const {
  const LinearChecks checks(kName, x);
  TORCH_CHECK(biases.empty() || biases.size() == weights.size(),
              "linear_multi: expected a bias or None for each of the ", weights.size(),
              " weights, got ", biases.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    checks.weight({"weights", i}, weights[i]);
    if (const LinearCall call = layer(i); call.has_bias()) {
      checks.bias({"biases", i}, *call.bias, call.weight);
    }
  }
  checks.plan(plan);
}

}  // namespace torch_ops::ops::linear
