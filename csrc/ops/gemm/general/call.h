// The arguments of gemm.
#pragma once

#include <optional>

#include "ops/binding/argument_checks.h"
#include "ops/binding/operator.h"

namespace torch_ops::ops::gemm {

// alpha * a @ b + beta * c. As in torch.matmul, a vector is a row on the left and a column on the
// right, and the result lacks that dimension.
struct GemmCall {
  static constexpr const char* kName = "gemm";
  static constexpr Schema kSchema{
      kName, "Tensor a, Tensor b, Tensor? c=None, Scalar alpha=1, Scalar beta=1", "Tensor"};

  const Tensor& a;
  const Tensor& b;
  const std::optional<Tensor>& c;
  at::Scalar alpha;
  at::Scalar beta;

  static const char* name() { return kName; }
  [[nodiscard]] bool has_c() const { return is_given(c); }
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
};

}  // namespace torch_ops::ops::gemm
