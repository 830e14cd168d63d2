// What the implementations of gemm have in common.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "ops/argument_checks.h"

namespace torch_ops::ops {

// alpha * a @ b + beta * c, in the order of the schema. It borrows the tensors. As in torch.matmul,
// a vector is a row on the left and a column on the right, and the result lacks that dimension.
struct GemmCall {
  static constexpr const char* kName = "gemm";

  const Tensor& a;
  const Tensor& b;
  const std::optional<Tensor>& c;
  at::Scalar alpha;
  at::Scalar beta;

  static const char* name() { return kName; }
  [[nodiscard]] bool has_c() const { return c && c->defined(); }
  // As in BLAS, a factor of 0 hides even a NaN.
  [[nodiscard]] bool reads_product() const { return alpha.toDouble() != 0; }
  [[nodiscard]] bool reads_c() const { return has_c() && beta.toDouble() != 0; }
  [[nodiscard]] bool any_input(TensorTest test) const {
    return test(a) || test(b) || (has_c() && test(*c));
  }

  // Returns the result's shape, or raises unless the arguments, and `out` if there is one, make a
  // valid call on any device.
  at::SymDimVector check(const Tensor* out = nullptr) const;

  // Unrounded, and differentiable in every mode.
  [[nodiscard]] Tensor by_pytorch() const;

  // Through the dispatcher.
  [[nodiscard]] Tensor dispatch() const;
  void dispatch_out(const Tensor& out) const;
};

// These give a function of a call the signature of the schema.
template <auto kFunction>
auto with_gemm_signature(const Tensor& a, const Tensor& b, const std::optional<Tensor>& c,
                         const at::Scalar& alpha, const at::Scalar& beta) {
  return kFunction({a, b, c, alpha, beta});
}

template <auto kFunction>
auto with_gemm_out_signature(const Tensor& out, const Tensor& a, const Tensor& b,
                             const std::optional<Tensor>& c, const at::Scalar& alpha,
                             const at::Scalar& beta) {
  return kFunction({a, b, c, alpha, beta}, out);
}

}  // namespace torch_ops::ops
