// What the implementations of linear, gated_linear and linear_multi have in common.
#pragma once

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <vector>

#include "ops/linear_checks.h"
#include "torch_ops/core/activation.h"

namespace torch_ops::ops {

inline const std::optional<Tensor> kNoTensor;

// A call holds an operator's arguments, in the order of its schema. It borrows the tensors.
struct LinearCall {
  static constexpr const char* kName = "linear";

  const Tensor& x;
  const Tensor& weight;
  const std::optional<Tensor>& bias;
  std::optional<std::string_view> activation;
  const std::optional<Tensor>& residual;
  std::optional<at::ScalarType> out_dtype;
  bool batch_invariant;
  std::optional<std::string_view> plan;

  static const char* name() { return kName; }
  [[nodiscard]] bool has_bias() const { return bias && bias->defined(); }
  [[nodiscard]] bool has_residual() const { return residual && residual->defined(); }
  [[nodiscard]] at::ScalarType result_dtype() const { return out_dtype.value_or(x.scalar_type()); }
  [[nodiscard]] at::SymDimVector result_shape() const;
  [[nodiscard]] Activation parsed_activation() const;
  [[nodiscard]] bool any_input(TensorTest test) const {
    return test(x) || test(weight) || (has_bias() && test(*bias)) ||
           (has_residual() && test(*residual));
  }

  // Raises unless the arguments, and `out` if there is one, make a valid call on any device.
  void check(const Tensor* out = nullptr) const;

  // Through the dispatcher.
  [[nodiscard]] Tensor dispatch() const;
  void dispatch_out(const Tensor& out) const;
};

struct GatedCall {
  static constexpr const char* kName = "gated_linear";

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
  [[nodiscard]] Tensor dispatch() const;
};

struct MultiCall {
  static constexpr const char* kName = "linear_multi";

  const Tensor& x;
  at::TensorList weights;
  c10::ArrayRef<std::optional<Tensor>> biases;  // One for each weight, or none at all.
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

  // Calls function(layer) for each layer, and lists the results.
  template <class Function>
  [[nodiscard]] std::vector<Tensor> map_layers(Function function) const {
    std::vector<Tensor> results;
    results.reserve(weights.size());
    for (std::size_t i = 0; i < weights.size(); ++i) results.push_back(function(layer(i)));
    return results;
  }

  void check() const;
  [[nodiscard]] std::vector<Tensor> dispatch() const;
};

// These give a function of a call the signature of the schema.
template <auto kFunction>
auto with_linear_signature(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                           std::optional<std::string_view> activation,
                           const std::optional<Tensor>& residual,
                           std::optional<at::ScalarType> out_dtype, bool batch_invariant,
                           std::optional<std::string_view> plan) {
  return kFunction({x, weight, bias, activation, residual, out_dtype, batch_invariant, plan});
}

template <auto kFunction>
auto with_linear_out_signature(const Tensor& out, const Tensor& x, const Tensor& weight,
                               const std::optional<Tensor>& bias,
                               std::optional<std::string_view> activation,
                               const std::optional<Tensor>& residual,
                               std::optional<at::ScalarType> out_dtype, bool batch_invariant,
                               std::optional<std::string_view> plan) {
  return kFunction({x, weight, bias, activation, residual, out_dtype, batch_invariant, plan}, out);
}

template <auto kFunction>
auto with_gated_signature(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight,
                          std::optional<std::string_view> activation, bool batch_invariant,
                          std::optional<std::string_view> plan) {
  return kFunction({x, gate_weight, up_weight, activation, batch_invariant, plan});
}

template <auto kFunction>
auto with_multi_signature(const Tensor& x, at::TensorList weights,
                          const c10::List<std::optional<Tensor>>& biases, bool batch_invariant,
                          std::optional<std::string_view> plan) {
  return kFunction({x, weights, biases.vec(), batch_invariant, plan});
}

}  // namespace torch_ops::ops
