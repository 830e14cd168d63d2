// rms_norm on the CPU, by PyTorch's operators.

#include "ops/norm/call.h"

namespace torch_ops::ops::norm {
namespace {

Tensor rms_norm_cpu(const RmsNormCall& call) {
  call.check();
  return call.by_pytorch_in_fixed_order();
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) { implement<RmsNormCall, rms_norm_cpu>(library); }

}  // namespace torch_ops::ops::norm
