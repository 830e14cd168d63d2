#pragma once

#include "ops/linear.h"

namespace torch_ops::ops {

// Owns the tensors of a call as autocast would pass them on, if it is on for the device.
class AutocastCall {
 public:
  AutocastCall(const LinearCall& call, c10::DeviceType device);
  AutocastCall(const AutocastCall&) = delete;
  AutocastCall& operator=(const AutocastCall&) = delete;

  [[nodiscard]] const LinearCall& get() const { return call_; }

 private:
  Tensor x_;
  Tensor weight_;
  std::optional<Tensor> bias_;
  std::optional<Tensor> residual_;
  LinearCall call_;
};

}  // namespace torch_ops::ops
