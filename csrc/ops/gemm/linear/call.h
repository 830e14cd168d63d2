// The arguments of linear, gated_linear and linear_multi, and of the forward pass that keeps
// slopes.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ops/binding/operator.h"
#include "ops/gemm/linear/checks.h"
#include "torch_ops/core/activation.h"

namespace torch_ops::ops::linear {

inline const std::optional<Tensor> kNoTensor;

// With its leading dimensions as the rows.
Tensor as_matrix(const Tensor& tensor);

struct LinearCall {
  static constexpr const char* kName = "linear";
  static constexpr Schema kSchema{
      kName,
      "Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? residual=None, "
      "ScalarType? out_dtype=None, bool batch_invariant=False, str? plan=None",
      "Tensor"};

  const Tensor& x;
  const Tensor& weight;
  const std::optional<Tensor>& bias;
  std::optional<std::string_view> activation;
  const std::optional<Tensor>& residual;
  std::optional<at::ScalarType> out_dtype;
  bool batch_invariant;
  std::optional<std::string_view> plan;

  // x @ weight.T, with no bias, activation or residual.
  static LinearCall product(const Tensor& x, const Tensor& weight,
                            std::optional<at::ScalarType> out_dtype = {},
                            bool batch_invariant = false) {
    return {x, weight, kNoTensor, {}, kNoTensor, out_dtype, batch_invariant, {}};
  }

  static const char* name() { return kName; }
  [[nodiscard]] bool has_bias() const { return is_given(bias); }
  [[nodiscard]] bool has_residual() const { return is_given(residual); }
  [[nodiscard]] at::ScalarType result_dtype() const { return out_dtype.value_or(x.scalar_type()); }
  [[nodiscard]] at::SymDimVector result_shape() const;
  [[nodiscard]] Activation parsed_activation() const;
  [[nodiscard]] bool any_input(TensorTest test) const {
    return test(x) || test(weight) || (has_bias() && test(*bias)) ||
           (has_residual() && test(*residual));
  }

  // Raises unless the arguments, and `out` if there is one, make a valid call on any device.
  void check(const Tensor* out = nullptr) const;
};

struct GatedCall {
  static constexpr const char* kName = "gated_linear";
  static constexpr Schema kSchema{
      kName,
      "Tensor x, Tensor gate_weight, Tensor up_weight, str? activation='silu', "
      "bool batch_invariant=False, str? plan=None",
      "Tensor"};

  const Tensor& x;
  const Tensor& gate_weight;
  const Tensor& up_weight;
  std::optional<std::string_view> activation;
  bool batch_invariant;
  std::optional<std::string_view> plan;

  // The result is the product of these two, unrounded.
  [[nodiscard]] LinearCall gate() const {
    return {x, gate_weight, kNoTensor, activation, kNoTensor, {}, batch_invariant, plan};
  }
  [[nodiscard]] LinearCall up() const {
    return {x, up_weight, kNoTensor, {}, kNoTensor, {}, batch_invariant, plan};
  }
  [[nodiscard]] bool any_input(TensorTest test) const {
    return gate().any_input(test) || test(up_weight);
  }

  void check() const;
};

struct MultiCall {
  static constexpr const char* kName = "linear_multi";
  static constexpr Schema kSchema{
      kName,
      "Tensor x, Tensor[] weights, Tensor?[] biases, bool batch_invariant=False, str? plan=None",
      "Tensor[]"};

  const Tensor& x;
  at::TensorList weights;
  OptionalTensors biases;  // One for each weight, or none at all.
  bool batch_invariant;
  std::optional<std::string_view> plan;

  [[nodiscard]] LinearCall layer(std::size_t index) const {
    const std::optional<Tensor>& bias = index < biases.size() ? biases[index] : kNoTensor;
    return {x, weights[index], bias, {}, kNoTensor, {}, batch_invariant, plan};
  }

  [[nodiscard]] bool any_input(TensorTest test) const {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (layer(i).any_input(test)) return true;
    }
    return false;
  }

  void check() const;
};

// A layer with an activation, or with `up_weight` a gated one. It returns the result, and for each
// weight the result's slope: its derivative by that weight's sums, in x's dtype.
struct SlopesCall {
  static constexpr const char* kName = "_linear_with_slopes";
  static constexpr Schema kSchema{kName,
                                  "Tensor x, Tensor weight, Tensor? up_weight, Tensor? bias, "
                                  "str? activation, Tensor? residual, bool batch_invariant",
                                  "Tensor[]"};

  const Tensor& x;
  const Tensor& weight;
  const std::optional<Tensor>& up_weight;
  const std::optional<Tensor>& bias;
  std::optional<std::string_view> activation;
  const std::optional<Tensor>& residual;
  bool batch_invariant;

  [[nodiscard]] bool is_gated() const { return is_given(up_weight); }
  [[nodiscard]] LinearCall layer() const {
    return {x, weight, bias, activation, residual, {}, batch_invariant, {}};
  }
  [[nodiscard]] GatedCall gated() const {
    return {x, weight, up_weight.value(), activation, batch_invariant, {}};
  }
  [[nodiscard]] bool any_input(TensorTest test) const {
    return layer().any_input(test) || (is_gated() && test(*up_weight));
  }

  void check() const;
};

// These also match the packed operators' calls, which so share much of the code in this folder.
template <class Call>
concept OneLayer = requires(Call call) { call.weight; };
template <class Call>
concept GatedLayer = requires(Call call) { call.gate_weight; };
template <class Call>
concept Siblings = requires(Call call) { call.weights; };

// Calls function(layer) for each layer, and lists the results.
template <Siblings Call, class Function>
std::vector<Tensor> map_layers(const Call& call, Function function) {
  std::vector<Tensor> results;
  results.reserve(call.weights.size());
  for (std::size_t i = 0; i < call.weights.size(); ++i) results.push_back(function(call.layer(i)));
  return results;
}

}  // namespace torch_ops::ops::linear
