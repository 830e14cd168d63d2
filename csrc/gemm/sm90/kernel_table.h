// The compiled kernels, by their row of kKernelConfigs.
#pragma once

#include <cuda_runtime_api.h>

#include "torch_ops/core/dtype.h"

namespace torch_ops::sm90 {

bool kernels_built();

// The kernel, made ready on the current device for as much shared memory as an SM has.
const void* load_kernel(int config, DType dtype, bool has_siblings);

// See DeviceDescription::resident_clusters.
int resident_clusters(int cluster_blocks, cudaStream_t stream);

}  // namespace torch_ops::sm90
