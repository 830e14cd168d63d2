#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "torch_ops/core/gemm/linear_group.h"
#include "torch_ops/core/gemm/linear_pointers.h"
#include "torch_ops/core/gemm/plan.h"

namespace torch_ops::sm90::float32 {

// A kernel for each output. The plan must have no obstacle.
void launch(const LinearGroup& group, std::span<const LinearPointers> pointers,
            const Sm90Plan& plan, cudaStream_t stream);

}  // namespace torch_ops::sm90::float32
