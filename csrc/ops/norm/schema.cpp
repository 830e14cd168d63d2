// Defines rms_norm, and gives it its result's shape.
#include "ops/norm/call.h"

namespace torch_ops::ops::norm {

TORCH_LIBRARY_FRAGMENT(torch_ops, library) { define<RmsNormCall>(library); }

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) { implement_by_empty_result<RmsNormCall>(library); }

}  // namespace torch_ops::ops::norm
