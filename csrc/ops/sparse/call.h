// The arguments of the sparse operators.
#pragma once

#include <optional>
#include <string_view>

#include "ops/binding/argument_checks.h"
#include "ops/binding/operator.h"
#include "ops/sparse/pattern.h"

namespace torch_ops::ops::sparse {

// A matrix, or its transpose, in the order of its own rows.
struct SparseOperand {
  const Tensor& values;
  const Tensor& pattern;
  sparse::Shape shape;
  std::int64_t traits;
};

// alpha * op(A) @ x + beta * y
struct ProductArguments {
  static constexpr std::string_view kArguments =
      "Tensor x, Tensor? y, Scalar alpha, Scalar beta, Tensor values, Tensor pattern, SymInt rows, "
      "SymInt columns, int traits, Tensor? transposed_values, Tensor? transposed_pattern, "
      "int transposed_traits, bool transpose, bool conjugate, str backend";

  const Tensor& x;
  const std::optional<Tensor>& y;
  at::Scalar alpha;
  at::Scalar beta;
  const Tensor& values;
  const Tensor& pattern;
  c10::SymInt rows;
  c10::SymInt columns;
  std::int64_t traits;
  // The same entries again, for `transpose` and for x's gradient. Their gradient goes to `values`.
  const std::optional<Tensor>& transposed_values;
  const std::optional<Tensor>& transposed_pattern;
  std::int64_t transposed_traits;
  bool transpose;
  bool conjugate;
  std::string_view backend;
};

// What both products convert to.
struct SparseCall : ProductArguments {
  bool is_vector;

  [[nodiscard]] const char* name() const { return is_vector ? "spmv" : "spmm"; }
  [[nodiscard]] bool has_y() const { return is_given(y); }
  // As in BLAS, a factor of 0 hides even a NaN.
  [[nodiscard]] bool reads_y() const { return has_y() && !beta.equal(0); }
  [[nodiscard]] bool any_input(TensorTest test) const {
    return test(x) || test(values) || (has_y() && test(*y));
  }
  [[nodiscard]] SparseOperand operand() const;

  // Returns the result's shape, or raises unless the arguments, and `out` if there is one, make a
  // valid call on any device.
  at::SymDimVector check(const Tensor* out = nullptr) const;
  // alpha * sums + beta * y, unrounded. `sums` is op(A) @ x, and is overwritten.
  [[nodiscard]] Tensor scaled_and_added(const Tensor& sums) const;
};

template <bool kIsVector>
struct ProductCall : ProductArguments {
  static constexpr Schema kSchema{kIsVector ? "spmv" : "spmm", kArguments, "Tensor"};

  operator SparseCall() const { return {*this, kIsVector}; }
};
using SpmvCall = ProductCall<true>;
using SpmmCall = ProductCall<false>;

using ops::dispatch;
template <class... Out>
auto dispatch(const SparseCall& call, const Out&... out) {
  return call.is_vector ? dispatch(SpmvCall{call}, out...) : dispatch(SpmmCall{call}, out...);
}

template <auto... kFunctions>
void implement_products(torch::Library& library) {
  implement<SpmvCall, kFunctions...>(library);
  implement<SpmmCall, kFunctions...>(library);
}

// For each entry, left[row] . right[column], unrounded.
struct SampledCall {
  static constexpr const char* kName = "sampled_product";
  static constexpr Schema kSchema{
      kName, "Tensor left, Tensor right, Tensor pattern, SymInt entries", "Tensor"};

  const Tensor& left;
  const Tensor& right;
  const Tensor& pattern;
  c10::SymInt entries;

  [[nodiscard]] sparse::Shape shape() const {
    return {left.size(0), right.size(0), entries.expect_int()};
  }
  // Raises unless the call is valid.
  [[nodiscard]] Tensor empty_result() const;
};

// A vector as a matrix of one column.
inline Tensor as_columns(const Tensor& dense) {
  return dense.dim() == 1 ? dense.unsqueeze(1) : dense;
}

}  // namespace torch_ops::ops::sparse
