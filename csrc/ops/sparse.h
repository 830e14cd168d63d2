// What the implementations of the sparse operators have in common.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <optional>
#include <string_view>
#include <utility>

#include "ops/argument_checks.h"
#include "torch_ops/core/sparse_pattern.h"

namespace torch_ops::ops {

// Raises unless the tensor can be the pattern of that shape. It must come from analyse_csr.
sparse::Pattern view_pattern(const char* op, const Tensor& pattern, const sparse::Shape& shape);

// Returns the pattern, and its traits. It raises for bad indices, and synchronises. The sides are
// from 0 to kMaxSide.
std::pair<Tensor, std::int64_t> analyse_csr(const Tensor& crow_indices, const Tensor& col_indices,
                                            std::int64_t rows, std::int64_t columns,
                                            int value_bytes);

// Each entry's row and column, in int32.
std::pair<Tensor, Tensor> decode_pattern(const Tensor& pattern, std::int64_t rows,
                                         std::int64_t columns, std::int64_t entries);

// A matrix, or its transpose, in the order of its own rows.
struct SparseOperand {
  const Tensor& values;
  const Tensor& pattern;
  sparse::Shape shape;
  std::int64_t traits;
};

// alpha * op(A) @ x + beta * y, in the order of the schema. It borrows the tensors.
struct SparseCall {
  bool is_vector;  // Which tells spmv from spmm.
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

  [[nodiscard]] const char* name() const { return is_vector ? "spmv" : "spmm"; }
  [[nodiscard]] bool has_y() const { return y && y->defined(); }
  // As in BLAS, a factor of 0 hides even a NaN.
  [[nodiscard]] bool reads_y() const { return has_y() && !beta.equal(0); }
  [[nodiscard]] bool any_input(TensorTest test) const {
    return test(x) || test(values) || (has_y() && test(*y));
  }
  [[nodiscard]] SparseOperand operand() const;

  // Returns the result's shape, or raises unless the arguments, and `out` if there is one, make a
  // valid call on any device.
  at::SymDimVector check(const Tensor* out = nullptr) const;
  // From op(A) @ x, which it may overwrite, to the unrounded result.
  [[nodiscard]] Tensor scaled_and_added(const Tensor& sums) const;

  // Through the dispatcher.
  [[nodiscard]] Tensor dispatch() const;
  void dispatch_out(const Tensor& out) const;
};

// For each entry, left[row] . right[column], unrounded.
struct SampledCall {
  static constexpr const char* kName = "sampled_product";

  const Tensor& left;
  const Tensor& right;
  const Tensor& pattern;
  c10::SymInt entries;

  [[nodiscard]] sparse::Shape shape() const {
    return {left.size(0), right.size(0), entries.expect_int()};
  }
  // Raises unless the call is valid.
  [[nodiscard]] Tensor empty_result() const;
  [[nodiscard]] Tensor dispatch() const;
};

// These give a function of a call the signature of the schema. `Out` is a Tensor or nothing.
template <auto kFunction, bool kIsVector, class... Out>
struct WithSparseSignature {
  static auto call(const Out&... out, const Tensor& x, const std::optional<Tensor>& y,
                   const at::Scalar& alpha, const at::Scalar& beta, const Tensor& values,
                   const Tensor& pattern, c10::SymInt rows, c10::SymInt columns,
                   std::int64_t traits, const std::optional<Tensor>& transposed_values,
                   const std::optional<Tensor>& transposed_pattern, std::int64_t transposed_traits,
                   bool transpose, bool conjugate, std::string_view backend) {
    return kFunction(
        {kIsVector, x, y, alpha, beta, values, pattern, std::move(rows), std::move(columns), traits,
         transposed_values, transposed_pattern, transposed_traits, transpose, conjugate, backend},
        out...);
  }
};

template <auto kFunction>
auto with_sampled_signature(const Tensor& left, const Tensor& right, const Tensor& pattern,
                            c10::SymInt entries) {
  return kFunction({left, right, pattern, std::move(entries)});
}

template <auto kProduct>
void register_sparse(torch::Library& library) {
  library.impl("spmv", &WithSparseSignature<kProduct, true>::call);
  library.impl("spmm", &WithSparseSignature<kProduct, false>::call);
}

template <auto kProductOut>
void register_sparse_out(torch::Library& library) {
  library.impl("spmv_out", &WithSparseSignature<kProductOut, true, Tensor>::call);
  library.impl("spmm_out", &WithSparseSignature<kProductOut, false, Tensor>::call);
}

// A vector as a matrix of one column.
inline Tensor as_columns(const Tensor& dense) {
  return dense.dim() == 1 ? dense.unsqueeze(1) : dense;
}

}  // namespace torch_ops::ops
