// Launches the normalisation kernels on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "torch_ops/core/dtype.h"

namespace torch_ops {

// out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset) + residual for each row, in fp32 and
// rounded once. A row's bits depend on nothing but its own values.
//
// All operands have one dtype, which is not float64, and any alignment. The elements of a row are
// contiguous. `out` is contiguous as a whole, and overlaps no input.
struct RmsNorm {
  DType dtype;
  std::int64_t rows;
  std::int64_t columns;
  const void* x;
  std::int64_t x_stride;
  const void* weight;  // If null, the whole factor in brackets is 1.
  float weight_offset;
  float eps;
  const void* residual;  // May be null.
  std::int64_t residual_stride;
  void* out;
};

void launch_rms_norm(const RmsNorm& norm, cudaStream_t stream);

}  // namespace torch_ops
