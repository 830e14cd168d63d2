// The arguments of rms_norm.
#pragma once

#include <optional>

#include "ops/binding/argument_checks.h"
#include "ops/binding/operator.h"

namespace torch_ops::ops::norm {

struct RmsNormCall {
  static constexpr const char* kName = "rms_norm";
  static constexpr Schema kSchema{
      kName, "Tensor x, Tensor? weight, float? eps, float weight_offset=0.0, Tensor? residual=None",
      "Tensor"};

  const Tensor& x;
  const std::optional<Tensor>& weight;
  std::optional<double> eps;
  double weight_offset;
  const std::optional<Tensor>& residual;

  [[nodiscard]] bool has_weight() const { return is_given(weight); }
  [[nodiscard]] bool has_residual() const { return is_given(residual); }
  [[nodiscard]] bool any_input(TensorTest test) const {
    return test(x) || (has_weight() && test(*weight)) || (has_residual() && test(*residual));
  }
  [[nodiscard]] at::ScalarType wide_dtype() const;
  [[nodiscard]] double eps_or_default() const;

  void check() const;
  [[nodiscard]] Tensor empty_result() const;
  // Differentiable in every mode.
  [[nodiscard]] Tensor by_pytorch() const;
  // Not differentiable, but a row's bits do not depend on the other rows.
  [[nodiscard]] Tensor by_pytorch_in_fixed_order() const;
};

}  // namespace torch_ops::ops::norm
