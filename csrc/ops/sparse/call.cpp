#include "ops/sparse/call.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

namespace torch_ops::ops::sparse {

SparseOperand SparseCall::operand() const {
  const sparse::Shape shape{rows.expect_int(), columns.expect_int(), values.size(0)};
  if (!transpose) return {values, pattern, shape, traits};
  return {*transposed_values,
          *transposed_pattern,
          {shape.columns, shape.rows, shape.entries},
          transposed_traits};
}

at::SymDimVector SparseCall::check(const Tensor* out) const {
  const char* op = name();
  const ArgumentChecks checks(op, "the matrix", values, ArgumentChecks::kComplexToo);
  checks.shape("the matrix's values", values, {values.sym_numel()});
  checks.on_lead_device("pattern", pattern);
  if (transpose) {
    TORCH_CHECK(transposed_values && transposed_pattern, op,
                ": a transposed product, or x's gradient, needs the transposed pattern");
    checks.like_result("transposed_values", *transposed_values, values.sym_sizes(),
                       values.scalar_type());
    checks.on_lead_device("transposed_pattern", *transposed_pattern);
  }
  checks.like_lead("x", x);
  const c10::SymInt& height = transpose ? columns : rows;
  const c10::SymInt& depth = transpose ? rows : columns;
  TORCH_CHECK(x.dim() == (is_vector ? 1 : 2) && expect_equal(x.sym_size(0), depth), op,
              ": expected x of shape [", depth, is_vector ? "]" : ", any]",
              " for a matrix of shape [", height, ", ", depth, "], got ", x.sym_sizes());
  at::SymDimVector shape(x.sym_sizes());
  shape.front() = height;
  if (has_y()) {
    checks.like_lead("y", *y);
    TORCH_CHECK(expect_broadcast(y->sym_sizes(), shape), op, ": expected y of shape ",
                c10::SymIntArrayRef(shape), ", got ", y->sym_sizes(),
                ", which does not broadcast to it");
  }
  if (!values.is_complex()) {
    checks.real("alpha", alpha);
    checks.real("beta", beta);
  }
  TORCH_CHECK(backend == "auto" || backend == "native" || backend == "cusparse", op,
              ": expected backend to be 'auto', 'native' or 'cusparse', got '", backend, "'");
  TORCH_CHECK(backend != "cusparse" || !x.is_cpu(), op,
              ": backend 'cusparse' needs CUDA tensors, got x on the CPU");
  if (out != nullptr) checks.out(*out, shape, x.scalar_type());
  return shape;
}

Tensor SparseCall::scaled_and_added(const Tensor& sums) const {
  if (!alpha.equal(1)) sums.mul_(alpha);
  return reads_y() ? sums.add_(*y, beta) : sums;
}

Tensor SampledCall::empty_result() const {
  const ArgumentChecks checks(kName, "left", left, ArgumentChecks::kComplexToo);
  checks.like_lead("right", right);
  checks.on_lead_device("pattern", pattern);
  TORCH_CHECK(
      left.dim() == 2 && right.dim() == 2 && expect_equal(left.sym_size(1), right.sym_size(1)),
      kName, ": expected matrices of one width, got shapes ", left.sym_sizes(), " and ",
      right.sym_sizes());
  return at::empty_symint({entries}, left.options().dtype(at::toOpMathType(left.scalar_type())));
}

}  // namespace torch_ops::ops::sparse
