// Defines rms_norm, and gives it its result's shape.
#include <ATen/ops/empty.h>

#include "ops/norm/call.h"

namespace torch_ops::ops::norm {
namespace {

Tensor rms_norm_meta(const RmsNormCall& call) {
  call.check();
  return at::empty_symint(call.x.sym_sizes(), call.x.options());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) { define<RmsNormCall>(library); }

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) { implement<RmsNormCall, rms_norm_meta>(library); }

}  // namespace torch_ops::ops::norm
