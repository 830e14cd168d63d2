#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

#include "torch_ops/core/arithmetic.h"

namespace torch_ops {

enum class Activation : std::uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu };

constexpr std::optional<Activation> parse_activation(std::string_view name) {
  if (name == "relu") return Activation::kRelu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "silu") return Activation::kSilu;
  return std::nullopt;
}

// x * sigmoid(gate)
template <class Real>
TORCH_OPS_HOST_DEVICE Real sigmoid_gated(Real x, Real gate) {
#ifdef __CUDA_ARCH__
  // A few units in fp32's last place off, at a third of the instructions.
  if constexpr (sizeof(Real) == sizeof(float)) return __fdividef(x, 1.0F + __expf(-gate));
#endif
  return x / (1 + std::exp(-gate));
}

// In place, on several values at once: they share one branch and hide each other's latency.
template <class Real, int kCount>
TORCH_OPS_HOST_DEVICE void activate(Activation activation, Real (&values)[kCount]) {
  constexpr Real kSqrtHalf = 0.70710678118654752440;
  constexpr Real kSqrt8OverPi = 1.59576912160573071176;
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      for (Real& x : values) x = x < 0 ? 0 : x;  // Unlike max(), this keeps a NaN.
      return;
    case Activation::kGelu:
      for (Real& x : values) x = Real(0.5) * x * (1 + std::erf(x * kSqrtHalf));
      return;
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 = sigmoid(2u)
      for (Real& x : values) x = sigmoid_gated(x, kSqrt8OverPi * x * (1 + Real(0.044715) * x * x));
      return;
    case Activation::kSilu:
      for (Real& x : values) x = sigmoid_gated(x, x);
      return;
  }
}

}  // namespace torch_ops
