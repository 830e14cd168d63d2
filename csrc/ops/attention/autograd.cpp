// The attention operators' refusal of gradients, and decode_attention's autocast rule.
#include "ops/attention/call.h"
#include "ops/binding/autocast.h"
#include "ops/binding/differentiation.h"

namespace torch_ops::ops::attention {
namespace {

template <class Call>
Tensor dispatch_undifferentiated(const Call& call) {
  TORCH_CHECK(!call.any_input(is_differentiated), Call::kName,
              ": it is for inference and has no derivative, but an argument requires grad. "
              "Use torch.no_grad(), or scaled_dot_product_attention for training.");
  const at::AutoDispatchBelowAutograd below;
  return dispatch(call);
}

// The result has scaled_dot_product_attention's dtype. But casting the caches would cost more than
// attending to them, so q takes their dtype, unless they differ from each other.
template <c10::DeviceType kDevice>
Tensor attention_autocast(const AttentionCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard below(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const bool keeps_caches = at::autocast::is_eligible(call.key_cache, kDevice) &&
                            call.key_cache.dtype() == call.value_cache.dtype();
  const at::ScalarType dtype =
      keeps_caches ? call.key_cache.scalar_type() : at::autocast::get_autocast_dtype(kDevice);
  const auto cast = [&](const Tensor& tensor) { return autocast_to(dtype, tensor, kDevice); };
  const Tensor result = dispatch(AttentionCall{cast(call.q), cast(call.key_cache),
                                               cast(call.value_cache), call.lengths, call.scale,
                                               call.window, call.sinks, call.batch_invariant});
  return to_autocast_dtype(result, kDevice);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  implement<AttentionCall, dispatch_undifferentiated<AttentionCall>>(library);
  implement<AppendCall, dispatch_undifferentiated<AppendCall>>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) {
  implement<AttentionCall, attention_autocast<c10::kCPU>>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) {
  implement<AttentionCall, attention_autocast<c10::kCUDA>>(library);
}

}  // namespace torch_ops::ops::attention
