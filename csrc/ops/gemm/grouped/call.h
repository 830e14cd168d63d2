// The arguments of grouped_linear and experts, and of the operators that serve them.
#pragma once

#include "ops/gemm/linear/call.h"
#include "ops/gemm/packed/format.h"
#include "torch_ops/core/gemm/weight_stack.h"

namespace torch_ops::ops::grouped {

// The plan that runs on any GPU, on its CUDA cores.
inline constexpr std::string_view kPortablePlan = "portable";

// [E, N, K] weights. With a format they are packed, and the tensor is [E, bytes].
struct Stack {
  const Tensor& data;
  at::IntArrayRef format;

  [[nodiscard]] bool is_packed() const { return !format.empty(); }
  [[nodiscard]] c10::SymInt groups() const { return data.sym_size(0); }
  [[nodiscard]] c10::SymInt rows() const {
    return is_packed() ? linear::layout_of(format).n : data.sym_size(1);
  }
  [[nodiscard]] c10::SymInt columns() const {
    return is_packed() ? linear::layout_of(format).k : data.sym_size(2);
  }
};

struct GroupedCall {
  static constexpr const char* kName = "grouped_linear";
  static constexpr Schema kSchema{
      kName,
      "Tensor x, Tensor weights, Tensor offsets, Tensor? bias=None, bool batch_invariant=False, "
      "str? plan=None, int[] format=[]",
      "Tensor"};

  const Tensor& x;
  const Tensor& weights;
  const Tensor& offsets;
  const std::optional<Tensor>& bias;
  bool batch_invariant;
  std::optional<std::string_view> plan;
  at::IntArrayRef format;

  [[nodiscard]] Stack stack() const { return {weights, format}; }
  [[nodiscard]] bool any_input(TensorTest test) const {
    return test(x) || test(weights) || (is_given(bias) && test(*bias));
  }
  [[nodiscard]] Tensor empty_result() const;

  void check() const;
};

struct ExpertsCall {
  static constexpr const char* kName = "experts";
  static constexpr std::string_view kClampedGate = "clamped_swiglu";
  static constexpr Schema kSchema{
      kName,
      "Tensor x, Tensor gate_up, Tensor down, Tensor indices, Tensor routing_weights, "
      "str? activation='silu', bool batch_invariant=False, Tensor? gate_up_bias=None, "
      "Tensor? down_bias=None, bool interleaved=False, float limit=7.0, Tensor? residual=None, "
      "str? plan=None, int[] gate_up_format=[], int[] down_format=[]",
      "Tensor"};

  const Tensor& x;
  const Tensor& gate_up;
  const Tensor& down;
  const Tensor& indices;
  const Tensor& routing_weights;
  std::optional<std::string_view> activation;
  bool batch_invariant;
  const std::optional<Tensor>& gate_up_bias;
  const std::optional<Tensor>& down_bias;
  bool interleaved;
  double limit;
  const std::optional<Tensor>& residual;
  std::optional<std::string_view> plan;  // One for both products, or two with a comma between.
  at::IntArrayRef gate_up_format;
  at::IntArrayRef down_format;

  [[nodiscard]] Stack gate_up_stack() const { return {gate_up, gate_up_format}; }
  [[nodiscard]] Stack down_stack() const { return {down, down_format}; }
  [[nodiscard]] std::optional<std::string_view> gate_up_plan() const;
  [[nodiscard]] std::optional<std::string_view> down_plan() const;
  [[nodiscard]] bool is_clamped() const { return activation == kClampedGate; }
  // None for the clamped gate.
  [[nodiscard]] Activation parsed_activation() const;
  [[nodiscard]] bool any_input(TensorTest test) const {
    const auto passes = [&](const auto& each) { return is_given(each) && test(*each); };
    return test(x) || test(gate_up) || test(down) || test(routing_weights) ||
           passes(gate_up_bias) || passes(down_bias) || passes(residual);
  }
  [[nodiscard]] Tensor empty_result() const;

  void check() const;
};

// grad[M, N] @ weights[group], which is the gradient of x for packed weights.
struct TransposedCall {
  static constexpr const char* kName = "_grouped_transposed_product";
  static constexpr Schema kSchema{
      kName, "Tensor grad, Tensor weights, Tensor offsets, int[] format", "Tensor"};

  const Tensor& grad;
  const Tensor& weights;
  const Tensor& offsets;
  at::IntArrayRef format;

  [[nodiscard]] bool any_input(TensorTest test) const { return test(grad); }
  [[nodiscard]] Tensor empty_result() const;

  void check() const;
};

// left[a group's rows].T @ right[the same rows] for each group, which is the weights' gradient.
struct OuterCall {
  static constexpr const char* kName = "_grouped_outer_product";
  static constexpr Schema kSchema{kName, "Tensor left, Tensor right, Tensor offsets", "Tensor"};

  const Tensor& left;
  const Tensor& right;
  const Tensor& offsets;

  [[nodiscard]] bool any_input(TensorTest test) const { return test(left) || test(right); }
  [[nodiscard]] Tensor empty_result() const;

  void check() const;
};

// The routing weights and the indices of a softmax router, for inference: see TopExperts.
struct TopExpertsCall {
  static constexpr const char* kName = "_top_experts";
  static constexpr Schema kSchema{
      kName, "Tensor logits, int count, bool normalize, bool in_float32", "(Tensor, Tensor)"};

  const Tensor& logits;
  std::int64_t count;
  bool normalize;
  bool in_float32;

  [[nodiscard]] at::ScalarType weights_dtype() const {
    return in_float32 ? at::kFloat : logits.scalar_type();
  }
  [[nodiscard]] std::tuple<Tensor, Tensor> empty_result() const;

  void check() const;
};

}  // namespace torch_ops::ops::grouped
