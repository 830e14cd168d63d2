#include "ops/attention/call.h"
#include "ops/binding/fast_path.h"

namespace torch_ops::ops::attention {

TORCH_OPS_BINDINGS(module) {
  bind_fast_path<AttentionCall>(module);
  bind_fast_path<AppendCall>(module);
}

}  // namespace torch_ops::ops::attention
