// Operands that enter a narrow product with a scale for each row, which then goes on the sums.
#pragma once

#include <ATen/core/Tensor.h>

#include "torch_ops/core/gemm/weight_format.h"

namespace torch_ops::ops::linear {

struct ScaledRows {
  at::Tensor values;
  at::Tensor scales = {};  // [..., 1], in the type of the sums. Undefined stands for ones.
};

// What quantize_x means for a weight of this format: see sm90/quantized_x.h. Blocks come multiplied
// by their scales, so 16 bits would round them again.
ScaledRows quantized_rows(const at::Tensor& x, const WeightFormat& format, at::ScalarType dtype);

// float32 rows as float16, each over the power of two that brings it to [2^14, 2^15). It
// overwrites them.
ScaledRows float16_rows(const at::Tensor& rows);

}  // namespace torch_ops::ops::linear
