#pragma once

#include <memory>

#include "torch_ops/gemm.h"

namespace torch_ops::sm90 {

std::unique_ptr<const LinearLauncher> make_launcher(const LinearGroup& group,
                                                    const DeviceDescription& device,
                                                    const Sm90Plan& plan);

}  // namespace torch_ops::sm90
