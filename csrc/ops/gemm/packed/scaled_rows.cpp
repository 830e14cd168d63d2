#include "ops/gemm/packed/scaled_rows.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <limits>

#include "torch_ops/core/gemm/sm90/sizes.h"

namespace torch_ops::ops::linear {
namespace {

at::Tensor largest_magnitudes(const at::Tensor& rows) {
  // A row without elements has no maximum, but its sum is the 0 that is wanted.
  if (rows.sym_size(-1) == 0) return rows.sum(-1, /*keepdim=*/true);
  return at::linalg_vector_norm(rows, std::numeric_limits<double>::infinity(), -1,
                                /*keepdim=*/true);
}

// It overwrites the rows, which are in the type of the sums.
ScaledRows as_float8(const at::Tensor& rows) {
  constexpr double kLargestFloat8 = 448;
  at::Tensor scales = largest_magnitudes(rows);
  // Divide by a tensor. Given a number, PyTorch on a GPU multiplies by its rounded reciprocal.
  scales = scales.div(at::full_like(scales, kLargestFloat8)).clamp_min(0x1p-126);
  return {rows.mul_(scales.reciprocal()).to(at::kFloat8_e4m3fn), scales};
}

}  // namespace

ScaledRows quantized_rows(const at::Tensor& x, const WeightFormat& format, at::ScalarType dtype) {
  const at::Tensor wide =
      x.to(at::toOpMathType(x.scalar_type()), /*non_blocking=*/false, /*copy=*/true);
  if (!format.has_groups()) {
    const ScaledRows rows = as_float8(wide);
    return {rows.values.to(dtype), rows.scales};
  }
  const c10::SymInt k = x.sym_size(-1);
  const c10::SymInt blocks = (k + sm90::kFloat8TileK - 1) / sm90::kFloat8TileK;
  const at::Tensor padded = at::constant_pad_nd_symint(wide, {0, blocks * sm90::kFloat8TileK - k});
  const ScaledRows each = as_float8(padded.unflatten_symint(-1, {blocks, sm90::kFloat8TileK}));
  return {each.values.to(wide.scalar_type())
              .mul_(each.scales)
              .flatten(-2)
              .narrow_symint(-1, 0, k)
              .to(dtype)};
}

ScaledRows float16_rows(const at::Tensor& rows) {
  constexpr int kExponentMask = 0x7F800000;
  const at::Tensor powers =
      largest_magnitudes(rows).view(at::kInt).bitwise_and(kExponentMask).view(at::kFloat);
  const at::Tensor scales = powers.clamp_min_(0x1p-100).mul_(0x1p-14);
  return {rows.div_(scales).to(at::kHalf), scales};
}

}  // namespace torch_ops::ops::linear
