#include "ops/gemm/linear/autocast.h"

#include <torch/library.h>

namespace torch_ops::ops::linear {

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) {
  implement_autocast<c10::kCPU, LinearCall, GatedCall, MultiCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) {
  implement_autocast<c10::kCUDA, LinearCall, GatedCall, MultiCall>(library);
}

}  // namespace torch_ops::ops::linear
