#include "ops/blas1/call.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty_like.h>

#include "ops/binding/storage_check.h"

namespace torch_ops::ops::blas1 {
namespace {

template <class ScaleNumber, class ScaleTensor, class SaxpyNumber, class SaxpyTensor>
auto dispatch_form(const AxpyCall& call) {
  if (const Tensor* a = call.a_tensor()) {
    return call.y != nullptr ? dispatch(SaxpyTensor{{*call.y, *a, call.x}})
                             : dispatch(ScaleTensor{{call.x, *a}});
  }
  const auto& a = std::get<at::Scalar>(call.a);
  return call.y != nullptr ? dispatch(SaxpyNumber{{*call.y, a, call.x}})
                           : dispatch(ScaleNumber{{call.x, a}});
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

Tensor dispatch(const AxpyCall& call) {
  return dispatch_form<Scale, ScaleByTensor, Saxpy, SaxpyByTensor>(call);
}

void dispatch_in_place(const AxpyCall& call) {
  dispatch_form<ScaleInPlace, ScaleByTensorInPlace, SaxpyInPlace, SaxpyByTensorInPlace>(call);
}

void DotCall::check() const {
  const ArgumentChecks checks("dot", "x", x);
  checks.like_lead("y", y);
  TORCH_CHECK(x.dim() == 1 && y.dim() == 1 && expect_equal(x.sym_size(0), y.sym_size(0)),
              "dot: expected x and y to be vectors of one length, got shapes ", x.sym_sizes(),
              " and ", y.sym_sizes());
  checks.result_dtype(result_dtype());
}

// Not at::dot: BLAS keeps a few running sums, and a float32 sum stops growing once it is 2^24 times
// as large as its terms.
Tensor DotCall::by_pytorch() const {
  const at::ScalarType wide = at::toOpMathType(x.scalar_type());
  return x.to(wide).mul(y).sum().to(result_dtype());
}

}  // namespace torch_ops::ops::blas1
