// The level-1 operators' schemas, what makes a call valid, and the Meta and CPU implementations.
#include "ops/blas1.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "ops/dispatching.h"
#include "ops/storage_check.h"

namespace torch_ops::ops {
namespace {

Tensor axpy_meta(const AxpyCall& call) {
  call.check(/*in_place=*/false);
  return call.empty_result();
}

void axpy_in_place_meta(const AxpyCall& call) { call.check(/*in_place=*/true); }

Tensor dot_meta(const DotCall& call) {
  call.check();
  return at::empty({}, call.x.options().dtype(call.result_dtype()));
}

Tensor axpy_cpu(const AxpyCall& call) { return axpy_meta(call).copy_(call.by_pytorch()); }

void axpy_in_place_cpu(const AxpyCall& call) {
  call.check(/*in_place=*/true);
  call.target().copy_(call.by_pytorch());
}

Tensor dot_cpu(const DotCall& call) {
  call.check();
  return call.by_pytorch();
}

// The Result is void for the in-place forms.
template <class Result>
Result dispatch_axpy(const AxpyCall& call) {
  const auto with_factor = [&]<class A>(const A& a) {
    constexpr bool kInPlace = std::is_void_v<Result>;
    const char* overload = std::is_same_v<A, Tensor> ? "Tensor" : "";
    static const auto scale = find_operator<Result(const Tensor&, const A&)>(
        kInPlace ? "torch_ops::scale_" : "torch_ops::scale", overload);
    static const auto saxpy = find_operator<Result(const Tensor&, const A&, const Tensor&)>(
        kInPlace ? "torch_ops::saxpy_" : "torch_ops::saxpy", overload);
    return call.y != nullptr ? saxpy.call(*call.y, a, call.x) : scale.call(call.x, a);
  };
  return std::visit(with_factor, call.a);
}

}  // namespace

const char* AxpyCall::name(bool in_place) const {
  if (y != nullptr) return in_place ? "saxpy_" : "saxpy";
  return in_place ? "scale_" : "scale";
}

void AxpyCall::check(bool in_place) const {
  const char* op = name(in_place);
  const char* target_name = y != nullptr ? "y" : "x";
  const ArgumentChecks checks(op, target_name, target());
  if (y != nullptr) {
    checks.like_lead("x", x);
    checks.shape("x", x, y->sym_sizes());
  }
  if (in_place) checks.writable(target_name, target());
  const Tensor* factor = a_tensor();
  if (factor == nullptr) return checks.real("a", std::get<at::Scalar>(a));
  TORCH_CHECK(factor->defined(), op, ": expected a number or a tensor as a, got None");
  check_dense(op, "a", *factor);
  check_storage(op, "a", *factor);
  TORCH_CHECK(expect_equal(factor->sym_numel(), 1), op, ": expected one element in a, got shape ",
              factor->sym_sizes());
  TORCH_CHECK(!factor->is_complex(), op, ": expected a real a, got ",
              name_of(factor->scalar_type()));
  TORCH_CHECK(factor->device() == x.device() || (factor->is_cpu() && factor->dim() == 0), op,
              ": expected a on x's device ", x.device(), " or as a 0-dim CPU tensor, got shape ",
              factor->sym_sizes(), " on ", factor->device());
}

Tensor AxpyCall::empty_result() const { return at::empty_like(target()); }

Tensor AxpyCall::by_pytorch() const {
  // In fp64 a product of floats is exact, as it is inside the kernel's fma.
  const bool is_float_sum = y != nullptr && x.scalar_type() == at::kFloat;
  const at::ScalarType wide = is_float_sum ? at::kDouble : at::toOpMathType(x.scalar_type());
  const Tensor product = a_tensor() != nullptr ? x.to(wide).mul(a_tensor()->to(wide).reshape({}))
                                               : x.to(wide).mul(std::get<at::Scalar>(a));
  return y != nullptr ? y->add(product) : product;
}

Tensor AxpyCall::dispatch() const { return dispatch_axpy<Tensor>(*this); }

void AxpyCall::dispatch_in_place() const { dispatch_axpy<void>(*this); }

void DotCall::check() const {
  const ArgumentChecks checks("dot", "x", x);
  checks.like_lead("y", y);
  TORCH_CHECK(x.dim() == 1 && y.dim() == 1 && expect_equal(x.sym_size(0), y.sym_size(0)),
              "dot: expected x and y to be vectors of one length, got shapes ", x.sym_sizes(),
              " and ", y.sym_sizes());
  checks.result_dtype(result_dtype());
}

// Not at::dot: BLAS keeps a few running sums, which stall once they are 2^24 times the terms.
Tensor DotCall::by_pytorch() const {
  const at::ScalarType wide = at::toOpMathType(x.scalar_type());
  return x.to(wide).mul(y).sum().to(result_dtype());
}

Tensor DotCall::dispatch() const {
  static const auto op = find_operator<decltype(with_dot_signature<dot_meta>)>("torch_ops::dot");
  return op.call(x, y, out_dtype);
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  for (const char* schema : {
           "scale(Tensor x, Scalar a) -> Tensor",
           "scale.Tensor(Tensor x, Tensor a) -> Tensor",
           "scale_(Tensor(a!) x, Scalar a) -> ()",
           "scale_.Tensor(Tensor(a!) x, Tensor a) -> ()",
           "saxpy(Tensor y, Scalar a, Tensor x) -> Tensor",
           "saxpy.Tensor(Tensor y, Tensor a, Tensor x) -> Tensor",
           "saxpy_(Tensor(a!) y, Scalar a, Tensor x) -> ()",
           "saxpy_.Tensor(Tensor(a!) y, Tensor a, Tensor x) -> ()",
           "dot(Tensor x, Tensor y, ScalarType? out_dtype=None) -> Tensor",
       }) {
    library.def(schema, {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  register_blas1<axpy_meta, axpy_in_place_meta, dot_meta>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  register_blas1<axpy_cpu, axpy_in_place_cpu, dot_cpu>(library);
}

}  // namespace torch_ops::ops
