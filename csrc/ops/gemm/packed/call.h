// The arguments of the operators that take packed weights: a vector of bytes and a format each.
#pragma once

#include "ops/gemm/linear/call.h"
#include "ops/gemm/packed/format.h"

namespace torch_ops::ops::linear {

// The plan that runs anywhere: see slices.h.
inline constexpr std::string_view kUnpackPlan = "unpack";

struct PackedCall {
  static constexpr const char* kName = "packed_linear";
  static constexpr Schema kSchema{
      kName,
      "Tensor x, Tensor weight, int[] format, Tensor? bias=None, str? activation=None, "
      "Tensor? residual=None, ScalarType? out_dtype=None, bool batch_invariant=False, "
      "str? plan=None, bool quantize_x=False",
      "Tensor"};

  const Tensor& x;
  const Tensor& weight;
  at::IntArrayRef format;
  const std::optional<Tensor>& bias;
  std::optional<std::string_view> activation;
  const std::optional<Tensor>& residual;
  std::optional<at::ScalarType> out_dtype;
  bool batch_invariant;
  std::optional<std::string_view> plan;
  bool quantize_x;

  // For reusing LinearCall's helpers that ignore the weight's shape. It cannot be run.
  [[nodiscard]] LinearCall without_format() const {
    return {x, weight, bias, activation, residual, out_dtype, batch_invariant, plan};
  }

  static const char* name() { return kName; }
  [[nodiscard]] packed::Layout layout() const { return layout_of(format); }
  [[nodiscard]] bool has_bias() const { return without_format().has_bias(); }
  [[nodiscard]] bool has_residual() const { return without_format().has_residual(); }
  [[nodiscard]] at::ScalarType result_dtype() const { return without_format().result_dtype(); }
  [[nodiscard]] at::SymDimVector result_shape() const;
  [[nodiscard]] Activation parsed_activation() const {
    return without_format().parsed_activation();
  }
  [[nodiscard]] bool any_input(TensorTest test) const { return without_format().any_input(test); }

  void check(const Tensor* out = nullptr) const;
};

struct PackedGatedCall {
  static constexpr const char* kName = "packed_gated_linear";
  static constexpr Schema kSchema{
      kName,
      "Tensor x, Tensor gate_weight, Tensor up_weight, int[] formats, str? activation='silu', "
      "bool batch_invariant=False, str? plan=None, bool quantize_x=False",
      "Tensor"};

  const Tensor& x;
  const Tensor& gate_weight;
  const Tensor& up_weight;
  at::IntArrayRef formats;
  std::optional<std::string_view> activation;
  bool batch_invariant;
  std::optional<std::string_view> plan;
  bool quantize_x;

  [[nodiscard]] GatedCall without_format() const {
    return {x, gate_weight, up_weight, activation, batch_invariant, plan};
  }
  [[nodiscard]] PackedCall gate() const {
    return {x,         gate_weight, format_at(formats, 0), kNoTensor, activation,
            kNoTensor, {},          batch_invariant,       plan,      quantize_x};
  }
  [[nodiscard]] PackedCall up() const {
    return {x,         up_weight, format_at(formats, 1), kNoTensor, {},
            kNoTensor, {},        batch_invariant,       plan,      quantize_x};
  }
  [[nodiscard]] bool any_input(TensorTest test) const { return without_format().any_input(test); }

  void check() const;
};

struct PackedMultiCall {
  static constexpr const char* kName = "packed_linear_multi";
  static constexpr Schema kSchema{
      kName,
      "Tensor x, Tensor[] weights, int[] formats, Tensor?[] biases, bool batch_invariant=False, "
      "str? plan=None, bool quantize_x=False",
      "Tensor[]"};

  const Tensor& x;
  at::TensorList weights;
  at::IntArrayRef formats;
  OptionalTensors biases;  // One for each weight, or none at all.
  bool batch_invariant;
  std::optional<std::string_view> plan;
  bool quantize_x;

  [[nodiscard]] MultiCall without_format() const {
    return {x, weights, biases, batch_invariant, plan};
  }
  [[nodiscard]] PackedCall layer(std::size_t index) const {
    const std::optional<Tensor>& bias = index < biases.size() ? biases[index] : kNoTensor;
    return {
        x,    weights[index], format_at(formats, index), bias, {}, kNoTensor, {}, batch_invariant,
        plan, quantize_x};
  }
  [[nodiscard]] bool any_input(TensorTest test) const { return without_format().any_input(test); }

  void check() const;
};

// grad[..., N] @ weight[N, K], which is the gradient of a layer's x.
struct TransposedCall {
  static constexpr const char* kName = "_packed_transposed_product";
  static constexpr Schema kSchema{kName, "Tensor grad, Tensor weight, int[] format", "Tensor"};

  const Tensor& grad;
  const Tensor& weight;
  at::IntArrayRef format;

  [[nodiscard]] bool any_input(TensorTest test) const { return test(grad); }
  [[nodiscard]] Tensor empty_result() const;

  void check() const;
};

struct UnpackCall {
  static constexpr const char* kName = "unpack";
  static constexpr Schema kSchema{kName, "Tensor weight, int[] format, ScalarType dtype", "Tensor"};

  const Tensor& weight;
  at::IntArrayRef format;
  at::ScalarType dtype;

  [[nodiscard]] Tensor empty_result() const;

  void check() const;
};

}  // namespace torch_ops::ops::linear
