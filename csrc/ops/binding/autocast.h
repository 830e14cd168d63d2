// Casts as PyTorch's products get them under autocast.
#pragma once

#include <ATen/autocast_mode.h>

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

}  // namespace torch_ops::ops
