// As in PyTorch, autocast leaves the out= form alone.
#include "ops/linear_autocast.h"

#include <torch/library.h>

namespace torch_ops::ops {
namespace {

template <class Call, c10::DeviceType kDevice>
auto cast_and_dispatch(const Call& call) {
  const c10::impl::ExcludeDispatchKeyGuard below(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  return with_autocast(call, kDevice, [](const Call& cast) { return cast.dispatch(); });
}

template <c10::DeviceType kDevice>
void register_autocast(torch::Library& library) {
  library.impl("linear", &with_linear_signature<cast_and_dispatch<LinearCall, kDevice>>);
  library.impl("gated_linear", &with_gated_signature<cast_and_dispatch<GatedCall, kDevice>>);
  library.impl("linear_multi", &with_multi_signature<cast_and_dispatch<MultiCall, kDevice>>);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) { register_autocast<c10::kCPU>(library); }

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) { register_autocast<c10::kCUDA>(library); }

}  // namespace torch_ops::ops
