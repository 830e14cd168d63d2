// The checks that all operators share, on every device.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

namespace torch_ops::ops {

using at::Tensor;
using TensorTest = bool (*)(const Tensor&);

// An absent tensor arrives as nullopt or as an undefined tensor.
inline bool is_given(const std::optional<Tensor>& tensor) { return tensor && tensor->defined(); }

// An argument as an error calls it: "weight", or "weights[2]".
struct ArgumentName {
  const char* name;
  std::optional<std::size_t> index;

  ArgumentName(const char* name, std::optional<std::size_t> index = {})
      : name(name), index(index) {}
};

std::string name_of(ArgumentName argument);
std::string name_of(at::ScalarType dtype);

// Compare sizes in a check. With symbolic sizes they add a run-time assertion, whereas == would add
// a guard and so force recompiles.
bool expect_equal(const c10::SymInt& a, const c10::SymInt& b);
bool expect_broadcast(c10::SymIntArrayRef sizes, c10::SymIntArrayRef shape);

// float16, bfloat16, float32 or float64.
bool is_supported(at::ScalarType dtype);
void check_supported(const char* op, ArgumentName name, at::ScalarType dtype);
// Raises unless it is int32 or int64.
void check_index_dtype(const char* op, ArgumentName name, at::ScalarType dtype);

// Each check raises an error that names the operator. The lead is the argument whose device and
// dtype the others must have, and the constructor checks it.
class ArgumentChecks {
 public:
  static constexpr bool kComplexToo = true;

  ArgumentChecks(const char* op, const char* lead_name, const Tensor& lead,
                 bool complex_too = false);

  void on_lead_device(ArgumentName name, const Tensor& tensor) const;
  void like_lead(ArgumentName name, const Tensor& tensor) const;
  void like_result(ArgumentName name, const Tensor& tensor, c10::SymIntArrayRef shape,
                   at::ScalarType dtype) const;
  void shape(ArgumentName name, const Tensor& tensor, c10::SymIntArrayRef shape) const;
  void writable(ArgumentName name, const Tensor& tensor) const;
  // The tensor of an out= form.
  void out(const Tensor& tensor, c10::SymIntArrayRef shape, at::ScalarType dtype) const;
  void real(ArgumentName name, const at::Scalar& number) const;
  void result_dtype(at::ScalarType dtype) const;

 protected:
  [[nodiscard]] const char* op() const { return op_; }
  [[nodiscard]] const Tensor& lead() const { return lead_; }
  // Not None, dense, and with memory for all its elements.
  void is_tensor(ArgumentName name, const Tensor& tensor) const;
  void has_lead_device_and_dtype(ArgumentName name, const Tensor& tensor) const;

 private:
  void has_lead_device(ArgumentName name, const Tensor& tensor) const;
  void has_dtype(ArgumentName name, const Tensor& tensor, at::ScalarType dtype,
                 const char* dtype_owner) const;

  const char* op_;
  const char* lead_name_;
  const Tensor& lead_;
};

}  // namespace torch_ops::ops
