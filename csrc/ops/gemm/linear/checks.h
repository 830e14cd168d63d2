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
  void bias(ArgumentName name, const Tensor& bias, const c10::SymInt& features) const;
  void bias_count(std::size_t biases, std::size_t weights) const;
  void activation(std::optional<std::string_view> activation) const;
  void plan(std::optional<std::string_view> plan) const;

  // Checks what follows a single layer's product: out_dtype, bias, residual, out and activation.
  template <class Layer>
  void epilogue(const Layer& layer, const c10::SymInt& features, const Tensor* out) const {
    const at::ScalarType dtype = layer.result_dtype();
    result_dtype(dtype);
    if (layer.has_bias()) bias("bias", *layer.bias, features);
    if (layer.has_residual()) like_result("residual", *layer.residual, layer.result_shape(), dtype);
    if (out != nullptr) this->out(*out, layer.result_shape(), dtype);
    activation(layer.activation);
  }

 protected:
  void columns(ArgumentName name, c10::SymIntArrayRef weight_shape) const;
};

}  // namespace torch_ops::ops::linear
