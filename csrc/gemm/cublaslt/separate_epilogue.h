#pragma once

#include "torch_ops/gemm.h"

namespace torch_ops {

// out = activation(sums + bias) * factors + residual, on any GPU. Sums and factors have the
// accumulator's dtype and one stride; null stands for zeros and ones.
void launch_separate_epilogue(const LinearProblem& problem, const LinearPointers& pointers,
                              const void* sums, const void* factors, std::int64_t sums_stride,
                              cudaStream_t stream);

}  // namespace torch_ops
