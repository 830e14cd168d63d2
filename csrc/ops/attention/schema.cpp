// Defines the attention operators, and gives them their results' shapes.

#include "ops/attention/call.h"

namespace torch_ops::ops::attention {

TORCH_LIBRARY_FRAGMENT(torch_ops, library) { define<AttentionCall, AppendCall>(library); }

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  implement_by_empty_result<AttentionCall, AppendCall>(library);
}

}  // namespace torch_ops::ops::attention
