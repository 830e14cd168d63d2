#include "ops/binding/fast_path.h"
#include "ops/gemm/general/call.h"

namespace torch_ops::ops::gemm {

TORCH_OPS_BINDINGS(module) { bind_fast_path_with_out<GemmCall>(module); }

}  // namespace torch_ops::ops::gemm
