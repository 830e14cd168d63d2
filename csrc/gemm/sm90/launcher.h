#pragma once

#include <memory>

#include "torch_ops/gemm.h"

namespace torch_ops::sm90 {

// `device` is one that describe_device returned, and so outlives the launcher.
std::unique_ptr<const LinearLauncher> make_launcher(const LinearGroup& group,
                                                    const DeviceDescription& device,
                                                    const Sm90Plan& plan);

}  // namespace torch_ops::sm90
