// The arguments of scale, saxpy and dot.
#pragma once

#include <optional>
#include <variant>

#include "ops/binding/argument_checks.h"
#include "ops/binding/operator.h"

namespace torch_ops::ops::blas1 {

using NumberOrTensor = std::variant<at::Scalar, Tensor>;

// a * x + y, or a * x without a y: what every form of scale and saxpy converts to.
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
};

// Each of the eight overloads below has its own schema, and converts to an AxpyCall.
template <class Factor>
struct ScaleArguments {
  const Tensor& x;
  Factor a;

  operator AxpyCall() const { return {nullptr, a, x}; }
};

template <class Factor>
struct SaxpyArguments {
  const Tensor& y;
  Factor a;
  const Tensor& x;

  operator AxpyCall() const { return {&y, a, x}; }
};

struct Scale : ScaleArguments<at::Scalar> {
  static constexpr Schema kSchema{"scale", "Tensor x, Scalar a", "Tensor"};
};
struct ScaleByTensor : ScaleArguments<const Tensor&> {
  static constexpr Schema kSchema{"scale.Tensor", "Tensor x, Tensor a", "Tensor"};
};
struct ScaleInPlace : ScaleArguments<at::Scalar> {
  static constexpr Schema kSchema{"scale_", "Tensor(a!) x, Scalar a", "()"};
};
struct ScaleByTensorInPlace : ScaleArguments<const Tensor&> {
  static constexpr Schema kSchema{"scale_.Tensor", "Tensor(a!) x, Tensor a", "()"};
};
struct Saxpy : SaxpyArguments<at::Scalar> {
  static constexpr Schema kSchema{"saxpy", "Tensor y, Scalar a, Tensor x", "Tensor"};
};
struct SaxpyByTensor : SaxpyArguments<const Tensor&> {
  static constexpr Schema kSchema{"saxpy.Tensor", "Tensor y, Tensor a, Tensor x", "Tensor"};
};
struct SaxpyInPlace : SaxpyArguments<at::Scalar> {
  static constexpr Schema kSchema{"saxpy_", "Tensor(a!) y, Scalar a, Tensor x", "()"};
};
struct SaxpyByTensorInPlace : SaxpyArguments<const Tensor&> {
  static constexpr Schema kSchema{"saxpy_.Tensor", "Tensor(a!) y, Tensor a, Tensor x", "()"};
};

// These call the operator of the right form.
using ops::dispatch;
Tensor dispatch(const AxpyCall& call);
void dispatch_in_place(const AxpyCall& call);

struct DotCall {
  static constexpr Schema kSchema{"dot", "Tensor x, Tensor y, ScalarType? out_dtype=None",
                                  "Tensor"};

  const Tensor& x;
  const Tensor& y;
  std::optional<at::ScalarType> out_dtype;

  [[nodiscard]] at::ScalarType result_dtype() const { return out_dtype.value_or(x.scalar_type()); }
  [[nodiscard]] bool any_input(TensorTest test) const { return test(x) || test(y); }

  void check() const;
  [[nodiscard]] Tensor by_pytorch() const;
};

template <auto kAxpy, auto kAxpyInPlace>
void implement_saxpy(torch::Library& library) {
  implement<Saxpy, kAxpy>(library);
  implement<SaxpyByTensor, kAxpy>(library);
  implement<SaxpyInPlace, kAxpyInPlace>(library);
  implement<SaxpyByTensorInPlace, kAxpyInPlace>(library);
}

template <auto kAxpy, auto kAxpyInPlace, auto kDot>
void implement_all(torch::Library& library) {
  implement<Scale, kAxpy>(library);
  implement<ScaleByTensor, kAxpy>(library);
  implement<ScaleInPlace, kAxpyInPlace>(library);
  implement<ScaleByTensorInPlace, kAxpyInPlace>(library);
  implement_saxpy<kAxpy, kAxpyInPlace>(library);
  implement<DotCall, kDot>(library);
}

}  // namespace torch_ops::ops::blas1
