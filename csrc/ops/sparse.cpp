// The sparse operators' schemas, what makes a call valid, and the Meta and CPU implementations.
#include "ops/sparse.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "ops/dispatching.h"

namespace torch_ops::ops {
namespace {

Tensor product_meta(const SparseCall& call) {
  const at::SymDimVector shape = call.check();
  return at::empty_symint(shape, call.x.options());
}

void product_out_meta(const SparseCall& call, const Tensor& out) { call.check(&out); }

Tensor sampled_meta(const SampledCall& call) { return call.empty_result(); }

// Calls visit(first entry, rows, columns) for runs of entries short enough to gather a row for
// each.
template <class Visit>
void for_each_run(const Tensor& pattern, const sparse::Shape& shape, std::int64_t width,
                  Visit visit) {
  const auto [rows, columns] = decode_pattern(pattern, shape.rows, shape.columns, shape.entries);
  const std::int64_t length = ceil_div(1 << 20, std::max<std::int64_t>(width, 1));
  for (std::int64_t first = 0; first < shape.entries; first += length) {
    visit(first, rows.slice(0, first, first + length), columns.slice(0, first, first + length));
  }
}

// In double precision, since a row's terms are added one after another.
Tensor unrounded_product(const SparseCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const SparseOperand a = call.operand();
  const Tensor x = as_columns(call.x);
  const Tensor values = as_columns(call.conjugate ? a.values.conj() : a.values);
  const at::ScalarType wide = x.is_complex() ? at::kComplexDouble : at::kDouble;
  const Tensor sums = at::zeros({a.shape.rows, x.size(1)}, x.options().dtype(wide));
  for_each_run(a.pattern, a.shape, x.size(1),
               [&](std::int64_t first, const Tensor& rows, const Tensor& columns) {
                 const Tensor terms = x.index_select(0, columns).to(wide);
                 sums.index_add_(0, rows, terms.mul_(values.narrow(0, first, rows.size(0))));
               });
  return call.scaled_and_added(call.is_vector ? sums.squeeze(1) : sums);
}

Tensor product_cpu(const SparseCall& call) {
  Tensor out = product_meta(call);
  return out.copy_(unrounded_product(call));
}

void product_out_cpu(const SparseCall& call, const Tensor& out) {
  call.check(&out);
  out.copy_(unrounded_product(call));
}

Tensor sampled_cpu(const SampledCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensor out = call.empty_result();
  for_each_run(call.pattern, call.shape(), call.left.size(1),
               [&](std::int64_t first, const Tensor& rows, const Tensor& columns) {
                 const Tensor terms = call.left.index_select(0, rows).to(out.scalar_type());
                 out.narrow(0, first, rows.size(0))
                     .copy_(terms.mul_(call.right.index_select(0, columns)).sum(1));
               });
  return out;
}

template <auto kShapedLike, class... Out>
auto dispatch_product(const SparseCall& call, const Out&... out) {
  using Signature = decltype(WithSparseSignature<kShapedLike, true, Out...>::call);
  constexpr bool kHasOut = sizeof...(Out) > 0;
  static const auto spmv =
      find_operator<Signature>(kHasOut ? "torch_ops::spmv_out" : "torch_ops::spmv");
  static const auto spmm =
      find_operator<Signature>(kHasOut ? "torch_ops::spmm_out" : "torch_ops::spmm");
  return (call.is_vector ? spmv : spmm)
      .call(out..., call.x, call.y, call.alpha, call.beta, call.values, call.pattern, call.rows,
            call.columns, call.traits, call.transposed_values, call.transposed_pattern,
            call.transposed_traits, call.transpose, call.conjugate, call.backend);
}

}  // namespace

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
  if (out != nullptr) {
    checks.like_result("out", *out, shape, x.scalar_type());
    checks.writable("out", *out);
  }
  return shape;
}

Tensor SparseCall::scaled_and_added(const Tensor& sums) const {
  if (!alpha.equal(1)) sums.mul_(alpha);
  return reads_y() ? sums.add_(*y, beta) : sums;
}

Tensor SparseCall::dispatch() const { return dispatch_product<product_meta>(*this); }

void SparseCall::dispatch_out(const Tensor& out) const {
  dispatch_product<product_out_meta>(*this, out);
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

Tensor SampledCall::dispatch() const {
  static const auto op =
      find_operator<decltype(with_sampled_signature<sampled_meta>)>("torch_ops::sampled_product");
  return op.call(left, right, pattern, entries);
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  const auto define = [&](const std::string& schema) {
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  };
  const char* operands =
      "Tensor x, Tensor? y, Scalar alpha, Scalar beta, Tensor values, Tensor pattern, SymInt rows, "
      "SymInt columns, int traits, Tensor? transposed_values, Tensor? transposed_pattern, "
      "int transposed_traits, bool transpose, bool conjugate, str backend";
  for (const char* name : {"spmv", "spmm"}) {
    define(c10::str(name, "(", operands, ") -> Tensor"));
    define(c10::str(name, "_out(Tensor(a!) out, ", operands, ") -> ()"));
  }
  define("sampled_product(Tensor left, Tensor right, Tensor pattern, SymInt entries) -> Tensor");
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  register_sparse<product_meta>(library);
  register_sparse_out<product_out_meta>(library);
  library.impl("sampled_product", &with_sampled_signature<sampled_meta>);
}

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  register_sparse<product_cpu>(library);
  register_sparse_out<product_out_cpu>(library);
  library.impl("sampled_product", &with_sampled_signature<sampled_cpu>);
}

}  // namespace torch_ops::ops
