#pragma once

#include <cuda_runtime_api.h>

#include "torch_ops/core/gemm/linear_problem.h"

namespace torch_ops::sm90 {

// Writes the problem's x as a QuantizedX.
void quantize_x(const void* x, const LinearProblem& problem, char* to, cudaStream_t stream);

}  // namespace torch_ops::sm90
