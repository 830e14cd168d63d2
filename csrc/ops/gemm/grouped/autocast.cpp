#include "ops/gemm/grouped/autocast.h"

#include <torch/library.h>

namespace torch_ops::ops::grouped {

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) {
  implement_autocast<c10::kCPU, GroupedCall, ExpertsCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) {
  implement_autocast<c10::kCUDA, GroupedCall, ExpertsCall>(library);
}

}  // namespace torch_ops::ops::grouped
