// What the implementations of torch_ops::linear have in common.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "torch_ops/core/activation.h"

namespace torch_ops::ops {

using at::Tensor;

// The only plan for CPU tensors.
inline constexpr std::string_view kCpuPlan = "cpu";

// The operator's arguments, in the order of its schema. It borrows the tensors.
struct LinearCall {
  const Tensor& x;
  const Tensor& weight;
  const std::optional<Tensor>& bias;
  std::optional<std::string_view> activation;
  const std::optional<Tensor>& residual;
  std::optional<at::ScalarType> out_dtype;
  bool batch_invariant;
  std::optional<std::string_view> plan;

  [[nodiscard]] bool has_bias() const { return bias && bias->defined(); }
  [[nodiscard]] bool has_residual() const { return residual && residual->defined(); }
  [[nodiscard]] at::ScalarType result_dtype() const { return out_dtype.value_or(x.scalar_type()); }
  [[nodiscard]] at::SymDimVector result_shape() const;
  [[nodiscard]] Activation parsed_activation() const;

  // Raises unless the arguments, and `out` if there is one, make a valid call on any device.
  void check(const Tensor* out = nullptr) const;
  void check_cpu_plan() const;

  // Through the dispatcher.
  [[nodiscard]] Tensor dispatch() const;
  void dispatch_out(const Tensor& out) const;
};

// Give a function of a LinearCall the signature of the schema.
template <auto kFunction>
auto with_linear_signature(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                           std::optional<std::string_view> activation,
                           const std::optional<Tensor>& residual,
                           std::optional<at::ScalarType> out_dtype, bool batch_invariant,
                           std::optional<std::string_view> plan) {
  return kFunction({x, weight, bias, activation, residual, out_dtype, batch_invariant, plan});
}

template <auto kFunction>
void with_linear_out_signature(const Tensor& out, const Tensor& x, const Tensor& weight,
                               const std::optional<Tensor>& bias,
                               std::optional<std::string_view> activation,
                               const std::optional<Tensor>& residual,
                               std::optional<at::ScalarType> out_dtype, bool batch_invariant,
                               std::optional<std::string_view> plan) {
  kFunction({x, weight, bias, activation, residual, out_dtype, batch_invariant, plan}, out);
}

}  // namespace torch_ops::ops
