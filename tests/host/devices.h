#pragma once

#include "torch_ops/core/device_description.h"

namespace torch_ops {

// As an H100 SXM describes itself.
inline DeviceDescription h100() {
  return {"H100", 90, 132, {0, 132, 66, 39, 30, 22, 17, 15, 15}, ""};
}

inline DeviceDescription h100_partition() {
  return {"H100", 90, 16, {0, 16, 8, 0, 0, 0, 0, 0, 0}, ""};
}

inline DeviceDescription a100() { return {"A100", 80, 108, {}, "the GPU is not a Hopper"}; }

}  // namespace torch_ops
