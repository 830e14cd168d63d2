// The activations on tensors, where no kernel fuses them.
#pragma once

#include <ATen/core/Tensor.h>

#include "torch_ops/core/activation.h"

namespace torch_ops::ops::linear {

using at::Tensor;

// activation(input), and grad * activation'(input). Both can be differentiated.
Tensor activated(Activation activation, const Tensor& input);
Tensor through_activation(Activation activation, const Tensor& grad, const Tensor& input);

// For contiguous sums. An element's bits do not depend on its position.
void activate_in_place(Activation activation, Tensor& sums);

}  // namespace torch_ops::ops::linear
