// Attention on the CPU. For batch invariance each sequence is computed alone, on just the tokens
// that it sees.
#include <ATen/TensorOperators.h>

#include <algorithm>

#include "ops/attention/by_pytorch.h"

namespace torch_ops::ops::attention {
namespace {

// The lengths can be read here, so the tokens that no sequence sees are left out.
Tensor attend_to_used_tokens(const AttentionCall& call) {
  if (call.q.numel() == 0) return call.empty_result();
  const Tensor ends = call.clamped_lengths();
  const auto begin = std::max<std::int64_t>(ends.min().item<std::int64_t>() - call.reach(), 0);
  const auto end = ends.max().item<std::int64_t>();
  return attend_by_pytorch({call.q, call.key_cache.slice(2, begin, end),
                            call.value_cache.slice(2, begin, end), ends - begin, call.scale,
                            call.window, call.sinks, call.batch_invariant});
}

// Calls attend(own) once for the whole batch, or under batch invariance once for each sequence.
// own(tensor) is the part of a batched tensor that this call is to work on.
Tensor together_or_alone(const AttentionCall& call, auto attend) {
  if (!call.batch_invariant) return attend([](const Tensor& batch) { return batch; });
  Tensor out = call.empty_result();
  for (std::int64_t i = 0; i < out.size(0); ++i) {
    const auto own = [i](const Tensor& batch) { return batch.narrow(0, i, 1); };
    own(out).copy_(attend(own));
  }
  return out;
}

Tensor attention_cpu(const AttentionCall& call) {
  call.check();
  return together_or_alone(call, [&](auto own) {
    return attend_to_used_tokens({own(call.q), own(call.key_cache), own(call.value_cache),
                                  own(call.lengths), call.scale, call.window, call.sinks,
                                  call.batch_invariant});
  });
}

Tensor append_then_attend(const AppendCall& call) {
  return attend_to_used_tokens(call.attention(append_by_pytorch(call)));
}

Tensor append_cpu(const AppendCall& call) {
  call.check();
  return together_or_alone(call.attention(call.q), [&](auto own) {
    return append_then_attend({own(call.q), own(call.key), own(call.value), own(call.key_cache),
                               own(call.value_cache), own(call.lengths), own(call.rotation),
                               call.q_weight, call.key_weight, call.eps, call.weight_offset,
                               call.scale, call.window, call.sinks, call.batch_invariant});
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  implement<AttentionCall, attention_cpu>(library);
  implement<AppendCall, append_cpu>(library);
}

}  // namespace torch_ops::ops::attention
