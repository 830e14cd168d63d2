// The checks that the linear operators share, on every device.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

namespace torch_ops::ops {

using at::Tensor;

// The only plan for CPU tensors.
inline constexpr std::string_view kCpuPlan = "cpu";

// An argument as an error calls it: "weight", or "weights[2]".
struct ArgumentName {
  const char* name;
  std::optional<std::size_t> index;

  ArgumentName(const char* name, std::optional<std::size_t> index = {})
      : name(name), index(index) {}
};

// Each check raises an error that names the operator. Constructing checks x.
class LinearChecks {
 public:
  LinearChecks(const char* op, const Tensor& x);

  void weight(ArgumentName name, const Tensor& weight) const;
  void bias(ArgumentName name, const Tensor& bias, const Tensor& weight) const;
  void shape(ArgumentName name, const Tensor& tensor, c10::SymIntArrayRef shape) const;
  void like_result(ArgumentName name, const Tensor& tensor, c10::SymIntArrayRef shape,
                   at::ScalarType dtype) const;
  void result_dtype(at::ScalarType dtype) const;
  void activation(std::optional<std::string_view> activation) const;
  void plan(std::optional<std::string_view> plan) const;

 private:
  void beside_x(ArgumentName name, const Tensor& tensor, at::ScalarType dtype,
                const char* dtype_owner) const;

  const char* op_;
  const Tensor& x_;
};

}  // namespace torch_ops::ops
