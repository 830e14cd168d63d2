// Defines the attention operators, and gives them their results' shapes.

#include "ops/attention/call.h"

namespace torch_ops::ops::attention {
namespace {

Tensor attention_meta(const AttentionCall& call) {
  call.check();
  return call.empty_result();
}

Tensor append_meta(const AppendCall& call) {
  call.check();
  return call.attention(call.q).empty_result();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) { define<AttentionCall, AppendCall>(library); }

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  implement<AttentionCall, attention_meta>(library);
  implement<AppendCall, append_meta>(library);
}

}  // namespace torch_ops::ops::attention
