// The checks that the linear operators share, on every device.
#pragma once

#include <optional>
#include <string_view>

#include "ops/binding/argument_checks.h"

namespace torch_ops::ops::linear {

// The only plan for CPU tensors.
inline constexpr std::string_view kCpuPlan = "cpu";

class LinearChecks : public ArgumentChecks {
 public:
  LinearChecks(const char* op, const Tensor& x);

  void weight(ArgumentName name, const Tensor& weight) const;
  void bias(ArgumentName name, const Tensor& bias, const Tensor& weight) const;
  void activation(std::optional<std::string_view> activation) const;
  void plan(std::optional<std::string_view> plan) const;
};

}  // namespace torch_ops::ops::linear
