#include "ops/gemm/packed/autocast.h"

#include <torch/library.h>

namespace torch_ops::ops::linear {

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) {
  implement_autocast<c10::kCPU, PackedCall, PackedGatedCall, PackedMultiCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) {
  implement_autocast<c10::kCUDA, PackedCall, PackedGatedCall, PackedMultiCall>(library);
}

}  // namespace torch_ops::ops::linear
