// What runs a kind of layer. Reports and both fusers ask here, before the batch's size is known.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>

namespace torch_ops::ops::linear {

// kHopper hands some plain products to cuBLASLt, at sizes where that is faster. kNone raises.
enum class Backend : std::uint8_t { kNone, kMeta, kCpu, kCublasLt, kHopper };

struct LinearRoute {
  Backend backend;
  std::string reason = {};  // For kNone and kCublasLt.
};

LinearRoute linear_route(c10::Device device, at::ScalarType dtype, bool has_unaligned_transpose,
                         bool batch_invariant);

}  // namespace torch_ops::ops::linear
