// Any LinearGroup on any GPU, through cuBLASLt.
#pragma once

#include <memory>
#include <vector>

#include "torch_ops/gemm.h"

namespace torch_ops::cublaslt {

std::unique_ptr<const LinearLauncher> make_launcher(const LinearGroup& group,
                                                    const DeviceDescription& device,
                                                    const CublasLtPlan& plan);

// The algorithms that can be asked for by name: there are some where one call does it all.
std::vector<CublasLtPlan> named_plans(const LinearGroup& group, const DeviceDescription& device);

}  // namespace torch_ops::cublaslt
