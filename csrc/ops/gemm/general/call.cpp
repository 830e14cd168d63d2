#include "ops/gemm/general/call.h"

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>

namespace torch_ops::ops::gemm {
namespace {

c10::SymIntArrayRef batch_shape(const Tensor& matrices) {
  return matrices.sym_sizes().slice(0, std::max<std::int64_t>(matrices.dim() - 2, 0));
}

std::int64_t k_dim_of_b(const Tensor& b) { return b.dim() == 1 ? -1 : -2; }

at::SymDimVector broadcast_batches(const Tensor& a, const Tensor& b) {
  try {
    return at::infer_size_symdimvector(batch_shape(a), batch_shape(b));
  } catch (const c10::Error&) {
    TORCH_CHECK(false, "gemm: expected the batch dimensions of a and b to broadcast, got shapes ",
                a.sym_sizes(), " and ", b.sym_sizes());
  }
}

}  // namespace

at::SymDimVector GemmCall::check(const Tensor* out) const {
  const ArgumentChecks checks(kName, "a", a);
  checks.like_lead("b", b);
  TORCH_CHECK(
      a.dim() >= 1 && b.dim() >= 1 && expect_equal(a.sym_size(-1), b.sym_size(k_dim_of_b(b))),
      "gemm: expected a of shape [..., M, K] or [K] and b of shape [..., K, N] or [K], got ",
      a.sym_sizes(), " and ", b.sym_sizes());
  at::SymDimVector shape = broadcast_batches(a, b);
  if (a.dim() > 1) shape.push_back(a.sym_size(-2));
  if (b.dim() > 1) shape.push_back(b.sym_size(-1));
  if (has_c()) {
    checks.like_lead("c", *c);
    TORCH_CHECK(expect_broadcast(c->sym_sizes(), shape),
                "gemm: expected c to broadcast to the result's shape ", c10::SymIntArrayRef(shape),
                ", got ", c->sym_sizes());
  }
  checks.real("alpha", alpha);
  checks.real("beta", beta);
  if (out != nullptr) checks.out(*out, shape, a.scalar_type());
  return shape;
}

Tensor GemmCall::by_pytorch() const {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType wide = at::toOpMathType(a.scalar_type());
  const Tensor sums = reads_product()
                          ? a.to(wide).matmul(b.to(wide)).mul(alpha)
                          : a.slice(-1, 0, 0).matmul(b.slice(k_dim_of_b(b), 0, 0)).to(wide);
  return reads_c() ? sums.add(*c, beta) : sums;
}

}  // namespace torch_ops::ops::gemm
