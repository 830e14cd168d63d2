// Operands that enter a narrow product with a scale for each row, which then goes on the sums.
#pragma once

#include <ATen/core/Tensor.h>

#include "torch_ops/core/gemm/weight_format.h"

namespace torch_ops::ops::linear {

struct ScaledRows {
  at::Tensor values;
  at::Tensor scales = {};  // [..., 1], in the type of the sums. Undefined stands for ones.
};

// x as quantize_x rounds it for a weight of this format: see sm90/quantized_x.h. If the format has
// groups, x has a scale for each block of K. Those are multiplied into the values, so a 16-bit
// `dtype` would round them a second time.
ScaledRows quantized_rows(const at::Tensor& x, const WeightFormat& format, at::ScalarType dtype);

// float32 rows as float16, each divided by the power of two that brings its largest magnitude into
// [2^14, 2^15). It overwrites `rows`.
ScaledRows float16_rows(const at::Tensor& rows);

}  // namespace torch_ops::ops::linear
