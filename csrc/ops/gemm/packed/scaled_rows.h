// Operands that enter a narrow product with a scale for each row, which then goes on the sums.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ops::ops::linear {

struct ScaledRows {
  at::Tensor values;
  at::Tensor scales = {};  // [..., 1], in the type of the sums. Undefined stands for ones.
};

// What quantize_x means: each row over its largest magnitude / 448, rounded to e4m3. The values
// come in `dtype`, which holds them exactly.
ScaledRows quantized_rows(const at::Tensor& x, at::ScalarType dtype);

// float32 rows as float16, each over the power of two that brings it to [2^14, 2^15). It
// overwrites them.
ScaledRows float16_rows(const at::Tensor& rows);

}  // namespace torch_ops::ops::linear
