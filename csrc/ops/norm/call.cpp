#include "ops/norm/call.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include <limits>

namespace torch_ops::ops::norm {
namespace {

// Sums the last dimension as a tree, in place. PyTorch's sum picks its order by the number of rows.
Tensor fold_columns(const Tensor& terms) {
  for (std::int64_t count = terms.size(-1); count > 1;) {
    const std::int64_t folded = count / 2;
    count -= folded;
    terms.narrow(-1, 0, folded).add_(terms.narrow(-1, count, folded));
  }
  return terms.narrow(-1, 0, 1);
}

Tensor normalised(const RmsNormCall& call, const Tensor& wide_x, const Tensor& mean_square) {
  Tensor result = wide_x * (mean_square + call.eps_or_default()).rsqrt();
  if (call.has_weight()) result = result * (call.weight->to(wide_x.dtype()) + call.weight_offset);
  if (call.has_residual()) result = result + *call.residual;
  return result.to(call.x.scalar_type()).contiguous();
}

}  // namespace

at::ScalarType RmsNormCall::wide_dtype() const {
  const bool has_double =
      x.scalar_type() == at::kDouble || (has_weight() && weight->scalar_type() == at::kDouble);
  return has_double ? at::kDouble : at::kFloat;
}

double RmsNormCall::eps_or_default() const {
  return eps.value_or(x.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                     : std::numeric_limits<float>::epsilon());
}

void RmsNormCall::check() const {
  const ArgumentChecks checks(kName, "x", x);
  TORCH_CHECK(x.dim() > 0, kName, ": expected x of shape [..., features], got a scalar");
  if (has_weight()) {
    checks.on_lead_device("weight", *weight);
    check_supported(kName, "weight", weight->scalar_type());
    checks.shape("weight", *weight, {x.sym_size(-1)});
  }
  if (has_residual()) {
    checks.like_lead("residual", *residual);
    checks.shape("residual", *residual, x.sym_sizes());
  }
}

Tensor RmsNormCall::empty_result() const { return at::empty_symint(x.sym_sizes(), x.options()); }

Tensor RmsNormCall::by_pytorch() const {
  const Tensor wide_x = x.to(wide_dtype());
  return normalised(*this, wide_x, (wide_x * wide_x).mean(-1, /*keepdim=*/true));
}

Tensor RmsNormCall::by_pytorch_in_fixed_order() const {
  if (x.numel() == 0) return at::empty(x.sizes(), x.options());
  const Tensor wide_x = x.to(wide_dtype());
  return normalised(*this, wide_x, fold_columns(wide_x * wide_x) / x.size(-1));
}

}  // namespace torch_ops::ops::norm
