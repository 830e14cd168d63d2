// The compiled kernels, by their row of kKernelConfigs.
#pragma once

#include "torch_ops/core/dtype.h"

namespace torch_ops::sm90 {

bool kernels_built();

// The kernel, made ready on the current device for as much shared memory as an SM has.
const void* load_kernel(int config, DType dtype, bool has_siblings);

}  // namespace torch_ops::sm90
