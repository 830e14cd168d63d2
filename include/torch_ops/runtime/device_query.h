#pragma once

#include <cuda_runtime_api.h>

#include "torch_ops/core/device_description.h"

namespace torch_ops {

// The SMs of the current device that the stream may use. The reference stays valid.
const DeviceDescription& describe_device(cudaStream_t stream);

}  // namespace torch_ops
