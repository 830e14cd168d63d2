// The dense operators' shortcuts for training: when each applies, and the backward pass's products.
#pragma once

#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {

// False for the tensors of tracers, DTensor and vmap, which have rules for the public operators
// only.
bool is_plain(const Tensor& tensor);

// Whether a forward pass in this thread and with such operands should keep its slopes. If not, the
// backward pass computes the sums again.
bool keeps_slopes(const Tensor& x, const Tensor& weight, bool batch_invariant);

// Whether a hook could update or free the weight as soon as its gradient arrives.
bool may_change_with_its_gradient(const Tensor& weight);

// Whether x's gradient should come from one node for all the siblings.
bool joins_input_gradients(const MultiCall& call);

// grads[0] @ weights[0] + grads[1] @ weights[1] + ..., in one launch where that can be done.
Tensor summed_input_gradient(at::TensorList grads, at::TensorList weights);

// left @ right. PyTorch's own product could drop terms: see cublaslt_split_k.h.
Tensor gradient_matmul(const Tensor& left, const Tensor& right);

}  // namespace torch_ops::ops::linear
