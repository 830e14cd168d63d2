#include "ops/gemm/packed/scaled_rows.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <limits>

namespace torch_ops::ops::linear {
namespace {

at::Tensor largest_magnitudes(const at::Tensor& rows) {
  // A row without elements has no maximum, but its sum is the 0 that is wanted.
  if (rows.sym_size(-1) == 0) return rows.sum(-1, /*keepdim=*/true);
  return at::linalg_vector_norm(rows, std::numeric_limits<double>::infinity(), -1,
                                /*keepdim=*/true);
}

}  // namespace

ScaledRows quantized_rows(const at::Tensor& x, at::ScalarType dtype) {
  constexpr double kLargestFloat8 = 448;
  at::Tensor values =
      x.to(at::toOpMathType(x.scalar_type()), /*non_blocking=*/false, /*copy=*/true);
  at::Tensor scales = largest_magnitudes(values);
  // Given a number, a GPU would multiply by its rounded reciprocal.
  scales = scales.div(at::full_like(scales, kLargestFloat8));
  scales = scales.masked_fill(scales.eq(0), 1);
  // A subnormal scale may have been rounded down by much, and e4m3 overflows to NaN.
  values = values.div_(scales).clamp_(-kLargestFloat8, kLargestFloat8).to(at::kFloat8_e4m3fn);
  return {values.to(dtype), scales};
}

ScaledRows float16_rows(const at::Tensor& rows) {
  constexpr int kExponentMask = 0x7F800000;
  const at::Tensor powers =
      largest_magnitudes(rows).view(at::kInt).bitwise_and(kExponentMask).view(at::kFloat);
  const at::Tensor scales = powers.clamp_min_(0x1p-100).mul_(0x1p-14);
  return {rows.div_(scales).to(at::kHalf), scales};
}

}  // namespace torch_ops::ops::linear
