// Autocast for operators that cast their inputs as PyTorch's matrix products do.
#pragma once

#include <ATen/autocast_mode.h>

#include "ops/binding/operator.h"
#include "ops/binding/storage_check.h"

namespace torch_ops::ops {

inline Tensor autocast_to(at::ScalarType dtype, const Tensor& tensor, c10::DeviceType device) {
  return cast_if_stored(tensor, [&](const Tensor& stored) {
    return at::autocast::cached_cast(dtype, stored, device);
  });
}

inline std::optional<Tensor> autocast_to(at::ScalarType dtype, const std::optional<Tensor>& tensor,
                                         c10::DeviceType device) {
  return tensor ? autocast_to(dtype, *tensor, device) : tensor;
}

template <class MaybeTensor>
MaybeTensor to_autocast_dtype(const MaybeTensor& tensor, c10::DeviceType device) {
  return autocast_to(at::autocast::get_autocast_dtype(device), tensor, device);
}

template <class Call, c10::DeviceType kDevice>
auto cast_and_dispatch(const Call& call) {
  const c10::impl::ExcludeDispatchKeyGuard below(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  return with_autocast(call, kDevice, [](const Call& cast) { return dispatch(cast); });
}

// Each Call needs a with_autocast(call, device, next) in its namespace, which casts the arguments
// and returns next(the cast call). As in PyTorch, autocast leaves the out= forms alone.
template <c10::DeviceType kDevice, class... Calls>
void implement_autocast(torch::Library& library) {
  (implement<Calls, cast_and_dispatch<Calls, kDevice>>(library), ...);
}

}  // namespace torch_ops::ops
