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

// gelu_tanh(x) = x (1 + tanh(u)) / 2 = x sigmoid(2u), with 2u = kScale (x + kCubic x^3).
inline constexpr double kGeluTanhScale = 1.59576912160573071176;  // sqrt(8 / pi)
inline constexpr double kGeluTanhCubic = 0.044715;

// Unlike max(), this keeps a NaN.
template <class Real>
TORCH_OPS_HOST_DEVICE Real relu(Real x) {
  return x < 0 ? 0 : x;
}

template <class Real>
TORCH_OPS_HOST_DEVICE Real activate(Activation activation, Real x) {
  constexpr Real kSqrtHalf = 0.70710678118654752440;
  switch (activation) {
    case Activation::kRelu:
      return relu(x);
    case Activation::kGelu:
      return x / 2 * std::erfc(-x * kSqrtHalf);
    case Activation::kGeluTanh:
      return x / (1 + std::exp(-Real(kGeluTanhScale) * x * (1 + Real(kGeluTanhCubic) * x * x)));
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kNone:
      break;
  }
  return x;
}

}  // namespace torch_ops
