// As in PyTorch, autocast leaves the out= form alone.
#include "ops/gemm/linear/autocast.h"

#include <torch/library.h>

namespace torch_ops::ops::linear {
namespace {

template <class Call, c10::DeviceType kDevice>
auto cast_and_dispatch(const Call& call) {
  const c10::impl::ExcludeDispatchKeyGuard below(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  return with_autocast(call, kDevice, [](const Call& cast) { return dispatch(cast); });
}

template <c10::DeviceType kDevice>
void register_autocast(torch::Library& library) {
  implement<LinearCall, cast_and_dispatch<LinearCall, kDevice>>(library);
  implement<GatedCall, cast_and_dispatch<GatedCall, kDevice>>(library);
  implement<MultiCall, cast_and_dispatch<MultiCall, kDevice>>(library);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) { register_autocast<c10::kCPU>(library); }

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) { register_autocast<c10::kCUDA>(library); }

}  // namespace torch_ops::ops::linear
