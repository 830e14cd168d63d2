#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {

Tensor as_matrix(const Tensor& tensor) {
  c10::SymInt rows = 1;
  for (std::int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) rows *= tensor.sym_size(dim);
  return tensor.reshape_symint({rows, tensor.sym_size(-1)});
}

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
  checks.epilogue(*this, weight.sym_sizes()[0], out);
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
  checks.bias_count(biases.size(), weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    checks.weight({"weights", i}, weights[i]);
    if (const LinearCall call = layer(i); call.has_bias()) {
      checks.bias({"biases", i}, *call.bias, call.weight.sym_sizes()[0]);
    }
  }
  checks.plan(plan);
}

void SlopesCall::check() const {
  if (!is_gated()) return layer().check();
  TORCH_CHECK(!layer().has_bias() && !layer().has_residual(), kName,
              ": a gated layer takes no bias or residual");
  gated().check();
}

}  // namespace torch_ops::ops::linear
