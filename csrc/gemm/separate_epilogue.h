#pragma once

#include "torch_ops/gemm.h"

namespace torch_ops {

// out = activation(sums + bias) + residual, on any GPU. `sums` has the accumulator's dtype; null
// stands for zeros.
void launch_separate_epilogue(const LinearProblem& problem, const LinearPointers& pointers,
                              const void* sums, std::int64_t sums_stride, cudaStream_t stream);

}  // namespace torch_ops
