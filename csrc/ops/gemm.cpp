// gemm's schemas, what makes a call valid, and the Meta and CPU implementations.
#include "ops/gemm.h"

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/dispatching.h"

namespace torch_ops::ops {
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

Tensor gemm_meta(const GemmCall& call) {
  const at::SymDimVector shape = call.check();
  return at::empty_symint(shape, call.a.options());
}

void gemm_out_meta(const GemmCall& call, const Tensor& out) { call.check(&out); }

Tensor gemm_cpu(const GemmCall& call) { return gemm_meta(call).copy_(call.by_pytorch()); }

void gemm_out_cpu(const GemmCall& call, const Tensor& out) {
  call.check(&out);
  out.copy_(call.by_pytorch());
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
  if (out != nullptr) {
    checks.like_result("out", *out, shape, a.scalar_type());
    checks.writable("out", *out);
  }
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

Tensor GemmCall::dispatch() const {
  static const auto op = find_operator<decltype(with_gemm_signature<gemm_meta>)>("torch_ops::gemm");
  return op.call(a, b, c, alpha, beta);
}

void GemmCall::dispatch_out(const Tensor& out) const {
  static const auto op =
      find_operator<decltype(with_gemm_out_signature<gemm_out_meta>)>("torch_ops::gemm_out");
  op.call(out, a, b, c, alpha, beta);
}

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  const std::string operands = "Tensor a, Tensor b, Tensor? c=None, Scalar alpha=1, Scalar beta=1";
  for (const std::string& schema :
       {"gemm(" + operands + ") -> Tensor", "gemm_out(Tensor(a!) out, " + operands + ") -> ()"}) {
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  library.impl("gemm", &with_gemm_signature<gemm_meta>);
  library.impl("gemm_out", &with_gemm_out_signature<gemm_out_meta>);
}

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  library.impl("gemm", &with_gemm_signature<gemm_cpu>);
  library.impl("gemm_out", &with_gemm_out_signature<gemm_out_cpu>);
}

}  // namespace torch_ops::ops
