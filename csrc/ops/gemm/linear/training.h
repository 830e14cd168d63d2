// What a training step has beside the public operators. Only the autograd layer calls it.
#pragma once

#include <vector>

#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {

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

// Tracers, DTensor and vmap have rules for the public operators only, so their tensors are not.
bool is_plain(const Tensor& tensor);

// Whether a forward pass in this thread and with such operands should keep its slopes. If not, the
// backward pass computes the sums again.
bool keeps_slopes(const Tensor& x, const Tensor& weight, bool batch_invariant);

// Whether a hook could step or free it as soon as its gradient arrives.
bool may_change_with_its_gradient(const Tensor& weight);

// Whether x's gradient should come from one node for all the siblings.
bool joins_input_gradients(const MultiCall& call);

// grads[0] @ weights[0] + grads[1] @ weights[1] + ..., in one launch where that can be done.
Tensor summed_input_gradient(at::TensorList grads, at::TensorList weights);

// left @ right. PyTorch's own product could drop terms: see cublaslt_split_k.h.
Tensor gradient_matmul(const Tensor& left, const Tensor& right);

}  // namespace torch_ops::ops::linear
