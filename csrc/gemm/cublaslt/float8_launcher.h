#pragma once

#include <memory>

#include "torch_ops/gemm.h"

namespace torch_ops::cublaslt {

// For a layer with quantize_x to which plan_obstacle has no objection.
std::unique_ptr<const LinearLauncher> make_float8_launcher(const LinearProblem& problem,
                                                           const DeviceDescription& device);

}  // namespace torch_ops::cublaslt
