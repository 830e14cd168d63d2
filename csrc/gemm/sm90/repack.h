#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "torch_ops/core/gemm/linear_problem.h"

namespace torch_ops {

// Copies a 16-bit matrix of any layout into rows of `to_stride` elements, a multiple of 8.
void repack_rows(const void* from, const MatrixLayout& layout, std::int64_t rows,
                 std::int64_t columns, void* to, std::int64_t to_stride, cudaStream_t stream);

}  // namespace torch_ops
