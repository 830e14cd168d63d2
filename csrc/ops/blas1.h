// What the implementations of scale, saxpy and dot have in common.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <optional>
#include <variant>

#include "ops/argument_checks.h"

namespace torch_ops::ops {

using NumberOrTensor = std::variant<at::Scalar, Tensor>;

// a * x + y, or a * x without a y. It borrows the vectors.
struct AxpyCall {
  const Tensor* y;
  NumberOrTensor a;
  const Tensor& x;

  // The operand that the in-place form writes, and whose layout the other form's result takes.
  [[nodiscard]] const Tensor& target() const { return y != nullptr ? *y : x; }
  [[nodiscard]] const Tensor* a_tensor() const { return std::get_if<Tensor>(&a); }
  [[nodiscard]] const char* name(bool in_place) const;

  [[nodiscard]] bool any_input(TensorTest test) const {
    return test(x) || (y != nullptr && test(*y)) || (a_tensor() != nullptr && test(*a_tensor()));
  }

  void check(bool in_place) const;
  [[nodiscard]] Tensor empty_result() const;
  // Unrounded, and differentiable in every mode.
  [[nodiscard]] Tensor by_pytorch() const;

  // Through the dispatcher.
  [[nodiscard]] Tensor dispatch() const;
  void dispatch_in_place() const;
};

struct DotCall {
  const Tensor& x;
  const Tensor& y;
  std::optional<at::ScalarType> out_dtype;

  [[nodiscard]] at::ScalarType result_dtype() const { return out_dtype.value_or(x.scalar_type()); }
  [[nodiscard]] bool any_input(TensorTest test) const { return test(x) || test(y); }

  void check() const;
  [[nodiscard]] Tensor by_pytorch() const;
  [[nodiscard]] Tensor dispatch() const;
};

// These give a function of a call the signature of the schema. A is a Scalar or a Tensor.
template <auto kFunction, class A>
auto with_scale_signature(const Tensor& x, const A& a) {
  return kFunction({nullptr, a, x});
}

template <auto kFunction, class A>
auto with_saxpy_signature(const Tensor& y, const A& a, const Tensor& x) {
  return kFunction({&y, a, x});
}

template <auto kFunction>
auto with_dot_signature(const Tensor& x, const Tensor& y, std::optional<at::ScalarType> out_dtype) {
  return kFunction({x, y, out_dtype});
}

template <auto kAxpy, auto kAxpyInPlace, auto kDot>
void register_blas1(torch::Library& library) {
  library.impl("scale", &with_scale_signature<kAxpy, at::Scalar>);
  library.impl("scale.Tensor", &with_scale_signature<kAxpy, Tensor>);
  library.impl("scale_", &with_scale_signature<kAxpyInPlace, at::Scalar>);
  library.impl("scale_.Tensor", &with_scale_signature<kAxpyInPlace, Tensor>);
  library.impl("saxpy", &with_saxpy_signature<kAxpy, at::Scalar>);
  library.impl("saxpy.Tensor", &with_saxpy_signature<kAxpy, Tensor>);
  library.impl("saxpy_", &with_saxpy_signature<kAxpyInPlace, at::Scalar>);
  library.impl("saxpy_.Tensor", &with_saxpy_signature<kAxpyInPlace, Tensor>);
  library.impl("dot", &with_dot_signature<kDot>);
}

}  // namespace torch_ops::ops
