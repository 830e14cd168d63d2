// Which back end would run a kind of layer, whatever the batch's size. nn's report, eager fusion
// and the Inductor pass all ask here.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>

namespace torch_ops::ops::linear {

// kHopper still hands some plain products to cuBLASLt, at sizes where that is faster. kNone means
// that the call would raise.
enum class Backend : std::uint8_t { kNone, kMeta, kCpu, kCublasLt, kHopper };

struct LinearRoute {
  Backend backend;
  std::string reason = {};  // For kNone and kCublasLt.
};

LinearRoute linear_route(c10::Device device, at::ScalarType dtype, bool has_unaligned_transpose,
                         bool batch_invariant);

}  // namespace torch_ops::ops::linear
