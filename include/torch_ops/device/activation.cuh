// The activations of core/activation.h for fp32 on a GPU, at a third of the instructions: an
// epilogue's time is time that the tensor cores wait. They are off by about 1e-7 of max(1, |x|).
#pragma once

#include "torch_ops/core/activation.h"

namespace torch_ops::device {

__device__ __forceinline__ float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// x * sigmoid(gate), given -gate * log2(e).
__device__ __forceinline__ float sigmoid_gated(float x, float exponent) {
  float sigmoid;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.0F + approximate_exp2(exponent)));
  return x * sigmoid;
}

// x Phi(x) = relu(x) - |x| Phi(-|x|), and log2 Phi(-a) is nearly a parabola. The polynomial is a
// minimax fit on [0, 8], weighted by the effect on the result. Beyond 8 it keeps falling, so
// the tail vanishes. Only +inf needs the clamp: -inf gives inf * 0, which is NaN as in PyTorch.
__device__ __forceinline__ float gelu(float x) {
  constexpr float kLogTail[] = {-3.86143427e-07F, 7.29128624e-06F, -2.07671328e-05F,
                                -0.000567308336F, 0.00766489329F,  -0.0529385917F,
                                -0.459053785F,    -1.15112484F,    -0.999999583F};
  const float a = fabsf(fminf(x, 16.0F));
  float log_tail = kLogTail[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) log_tail = fmaf(log_tail, a, kLogTail[i]);
  return fmaf(-a, approximate_exp2(log_tail), relu(x));
}

// Calls body(function), unless there is no activation: one branch for all that the body does.
template <class Body>
__device__ __forceinline__ void with_activation(Activation activation, Body body) {
  constexpr float kMinusLog2E = -1.44269504F;
  constexpr float kLinear = kMinusLog2E * kGeluTanhScale;
  constexpr float kCubic = kLinear * kGeluTanhCubic;
  if (activation == Activation::kNone) return;
  if (activation == Activation::kSilu) {
    body([](float x) { return sigmoid_gated(x, kMinusLog2E * x); });
  } else if (activation == Activation::kGelu) {
    body([](float x) { return gelu(x); });
  } else if (activation == Activation::kGeluTanh) {
    body([](float x) { return sigmoid_gated(x, x * fmaf(x * x, kCubic, kLinear)); });
  } else {
    body([](float x) { return relu(x); });
  }
}

}  // namespace torch_ops::device
