#include "ops/binding/fast_path.h"
#include "ops/norm/call.h"

namespace torch_ops::ops::norm {

TORCH_OPS_BINDINGS(module) { bind_fast_path<RmsNormCall>(module); }

}  // namespace torch_ops::ops::norm
