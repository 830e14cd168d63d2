#include "ops/gemm/linear/activation.h"

#include <ATen/Dispatch.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>

#include "ops/binding/parallel.h"

namespace torch_ops::ops::linear {
namespace {

// Not ATen's activations: their vector and scalar forms round differently, and which one an
// element gets depends on its position.
template <class Real>
void activate_each(Activation activation, const Tensor& sums) {
  Real* data = sums.mutable_data_ptr<Real>();
  for_each_range_in_parallel(sums.numel(), 4096, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) data[i] = activate(activation, data[i]);
  });
}

}  // namespace

Tensor activated(Activation activation, const Tensor& input) {
  switch (activation) {
    case Activation::kRelu:
      return input.relu();
    case Activation::kGelu:
      return at::gelu(input, "none");
    case Activation::kGeluTanh:
      return at::gelu(input, "tanh");
    case Activation::kSilu:
      return at::silu(input);
    case Activation::kNone:
      break;
  }
  return input;
}

Tensor through_activation(Activation activation, const Tensor& grad, const Tensor& input) {
  switch (activation) {
    case Activation::kRelu:
      return at::threshold_backward(grad, input, 0);
    case Activation::kGelu:
      return at::gelu_backward(grad, input, "none");
    case Activation::kGeluTanh:
      return at::gelu_backward(grad, input, "tanh");
    case Activation::kSilu: {
      if (!at::GradMode::is_enabled()) return at::silu_backward(grad, input);
      const Tensor sigmoid = input.sigmoid();  // silu_backward has no derivative of its own.
      return grad * sigmoid * (1 + input * (1 - sigmoid));
    }
    case Activation::kNone:
      break;
  }
  return grad;
}

void activate_in_place(Activation activation, Tensor& sums) {
  if (activation == Activation::kNone) return;
  if (sums.is_cpu()) {
    AT_DISPATCH_FLOATING_TYPES(sums.scalar_type(), "linear",
                               [&] { activate_each<scalar_t>(activation, sums); });
  } else if (activation == Activation::kRelu) {
    sums.relu_();
  } else if (activation == Activation::kSilu) {
    at::silu_(sums);
  } else {
    at::gelu_(sums, activation == Activation::kGelu ? "none" : "tanh");
  }
}

}  // namespace torch_ops::ops::linear
