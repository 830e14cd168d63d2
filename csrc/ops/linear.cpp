// The linear operators' schemas, what makes a call valid, and the Meta implementations.
#include "ops/linear.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <string>

#include "ops/dispatching.h"

namespace torch_ops::ops {
namespace {

Tensor empty_result(const LinearCall& call) {
  return at::empty_symint(call.result_shape(), call.x.options().dtype(call.result_dtype()));
}

Tensor linear_meta(const LinearCall& call) {
  call.check();
  return empty_result(call);
}

void linear_out_meta(const LinearCall& call, const Tensor& out) { call.check(&out); }

Tensor gated_meta(const GatedCall& call) {
  call.check();
  return empty_result(call.gate());
}

std::vector<Tensor> multi_meta(const MultiCall& call) {
  call.check();
  return call.map_layers(empty_result);
}

}  // namespace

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

Tensor LinearCall::dispatch() const {
  static const auto op =
      find_operator<decltype(with_linear_signature<linear_meta>)>("torch_ops::linear");
  return op.call(x, weight, bias, activation, residual, out_dtype, batch_invariant, plan);
}

void LinearCall::dispatch_out(const Tensor& out) const {
  static const auto op =
      find_operator<decltype(with_linear_out_signature<linear_out_meta>)>("torch_ops::linear_out");
  op.call(out, x, weight, bias, activation, residual, out_dtype, batch_invariant, plan);
}

Tensor GatedCall::dispatch() const {
  static const auto op =
      find_operator<decltype(with_gated_signature<gated_meta>)>("torch_ops::gated_linear");
  return op.call(x, gate_weight, up_weight, activation, batch_invariant, plan);
}

std::vector<Tensor> MultiCall::dispatch() const {
  static const auto op =
      find_operator<decltype(with_multi_signature<multi_meta>)>("torch_ops::linear_multi");
  return op.call(x, weights, c10::List<std::optional<Tensor>>(biases), batch_invariant, plan);
}

TORCH_LIBRARY(torch_ops, library) {
  // No argument is keyword-only: PyTorch's vmap and DTensor rules cannot take such tensors.
  const auto define = [&](const std::string& start, const char* result) {
    const std::string schema = start + ", bool batch_invariant=False, str? plan=None) -> " + result;
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  };
  const std::string layer =
      "Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? residual=None, "
      "ScalarType? out_dtype=None";
  define("linear(" + layer, "Tensor");
  define("linear_out(Tensor(a!) out, " + layer, "()");
  define("gated_linear(Tensor x, Tensor gate_weight, Tensor up_weight, str? activation='silu'",
         "Tensor");
  define("linear_multi(Tensor x, Tensor[] weights, Tensor?[] biases", "Tensor[]");
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  library.impl("linear", TORCH_FN(with_linear_signature<linear_meta>));
  library.impl("linear_out", TORCH_FN(with_linear_out_signature<linear_out_meta>));
  library.impl("gated_linear", TORCH_FN(with_gated_signature<gated_meta>));
  library.impl("linear_multi", TORCH_FN(with_multi_signature<multi_meta>));
}

}  // namespace torch_ops::ops
