// The activations of core/activation.h for fp32 on a GPU, at a third of the instructions: an
// epilogue's time is time that the tensor cores wait. They are off by about 1e-7 of max(1, |x|).
#pragma once

#include "torch_ops/core/activation.h"

namespace torch_ops::device {

__device__ __forceinline__ float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline constexpr float kMinusLog2E = -1.44269504F;

// sigmoid(gate), given -gate * log2(e).
__device__ __forceinline__ float sigmoid_of_exponent(float exponent) {
  float sigmoid;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.0F + approximate_exp2(exponent)));
  return sigmoid;
}

// x * sigmoid(gate), given -gate * log2(e).
__device__ __forceinline__ float sigmoid_gated(float x, float exponent) {
  return x * sigmoid_of_exponent(exponent);
}

// The derivative of x * sigmoid(gate), given also the gate's derivative.
__device__ __forceinline__ float sigmoid_gated_slope(float x, float exponent, float gate_slope) {
  const float sigmoid = sigmoid_of_exponent(exponent);
  return sigmoid * fmaf(x * (1 - sigmoid), gate_slope, 1);
}

// Phi(-a) for a >= 0, whose log2 is nearly a parabola. The polynomial is a minimax fit on [0, 8],
// weighted by the effect on gelu. Beyond 8 it keeps falling, so the tail vanishes.
__device__ __forceinline__ float normal_tail(float a) {
  constexpr float kLogTail[] = {-3.86143427e-07F, 7.29128624e-06F, -2.07671328e-05F,
                                -0.000567308336F, 0.00766489329F,  -0.0529385917F,
                                -0.459053785F,    -1.15112484F,    -0.999999583F};
  float log_tail = kLogTail[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) log_tail = fmaf(log_tail, a, kLogTail[i]);
  return approximate_exp2(log_tail);
}

// x Phi(x) = relu(x) - |x| Phi(-|x|). Only +inf needs the clamp: -inf gives inf * 0, which is NaN
// as in PyTorch.
__device__ __forceinline__ float gelu(float x) {
  const float a = fabsf(fminf(x, 16.0F));
  return fmaf(-a, normal_tail(a), relu(x));
}

// Phi(x) + x phi(x).
__device__ __forceinline__ float gelu_slope(float x) {
  constexpr float kPeakDensity = 0.39894228F;
  const float tail = normal_tail(fabsf(x));
  return fmaf(kPeakDensity * x, approximate_exp2(kMinusLog2E / 2 * x * x), x < 0 ? tail : 1 - tail);
}

__device__ __forceinline__ float gelu_tanh_exponent(float x) {
  constexpr float kLinear = kMinusLog2E * kGeluTanhScale;
  constexpr float kCubic = kLinear * kGeluTanhCubic;
  return x * fmaf(x * x, kCubic, kLinear);
}

// Calls body(function), unless there is no activation: one branch for all that the body does.
template <class Body>
__device__ __forceinline__ void with_activation(Activation activation, Body body) {
  if (activation == Activation::kNone) return;
  if (activation == Activation::kSilu) {
    body([](float x) { return sigmoid_gated(x, kMinusLog2E * x); });
  } else if (activation == Activation::kGelu) {
    body([](float x) { return gelu(x); });
  } else if (activation == Activation::kGeluTanh) {
    body([](float x) { return sigmoid_gated(x, gelu_tanh_exponent(x)); });
  } else {
    body([](float x) { return relu(x); });
  }
}

// Calls body(the function's derivative).
template <class Body>
__device__ __forceinline__ void with_activation_slope(Activation activation, Body body) {
  if (activation == Activation::kSilu) {
    body([](float x) { return sigmoid_gated_slope(x, kMinusLog2E * x, 1); });
  } else if (activation == Activation::kGelu) {
    body([](float x) { return gelu_slope(x); });
  } else if (activation == Activation::kGeluTanh) {
    constexpr float kLinear = kGeluTanhScale;
    constexpr float kSquare = 3 * kGeluTanhScale * kGeluTanhCubic;
    body([](float x) {
      return sigmoid_gated_slope(x, gelu_tanh_exponent(x), fmaf(x * x, kSquare, kLinear));
    });
  } else {
    body([left = activation == Activation::kRelu ? 0.0F : 1.0F](float x) {
      return x <= 0 ? left : 1.0F;
    });
  }
}

}  // namespace torch_ops::device
