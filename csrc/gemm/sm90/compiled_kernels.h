// The compiled kernels, by their row of kKernels.
#pragma once

#include "gemm/sm90/launch.h"

namespace torch_ops::sm90 {

struct CompiledKernel {
  const void* function;
  void (*launch)(Launch&);
};

// instance.cu defines it, once for each row.
template <int kRow>
CompiledKernel compiled_kernel(DType dtype, WeightEncoding encoding);

// The kernel, made ready on the current device for as much shared memory as an SM has.
CompiledKernel load_kernel(int row, const LinearProblem& problem);

}  // namespace torch_ops::sm90
