#include "ops/binding/argument_checks.h"

#include <ATen/MemoryOverlap.h>

#include "ops/binding/storage_check.h"
#include "torch_ops/core/error.h"

namespace torch_ops::ops {
namespace {

bool is_16_bit(at::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }

}  // namespace

std::string name_of(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

std::string name_of(ArgumentName argument) {
  return argument.index ? concat(argument.name, "[", *argument.index, "]") : argument.name;
}

bool expect_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

bool expect_broadcast(c10::SymIntArrayRef sizes, c10::SymIntArrayRef shape) {
  const auto fits = [](const c10::SymInt& size, const c10::SymInt& target) {
    return TORCH_GUARD_OR_FALSE(size.sym_eq(1)) || expect_equal(size, target);
  };
  return sizes.size() <= shape.size() &&
         std::equal(sizes.rbegin(), sizes.rend(), shape.rbegin(), fits);
}

bool is_supported(at::ScalarType dtype) {
  return is_16_bit(dtype) || dtype == at::kFloat || dtype == at::kDouble;
}

void check_supported(const char* op, ArgumentName name, at::ScalarType dtype) {
  TORCH_CHECK(is_supported(dtype), op, ": expected ", name_of(name),
              " to be float16, bfloat16, float32 or float64, got ", name_of(dtype));
}

void check_index_dtype(const char* op, ArgumentName name, at::ScalarType dtype) {
  TORCH_CHECK(dtype == at::kInt || dtype == at::kLong, op, ": expected ", name_of(name),
              " to be int32 or int64, got ", name_of(dtype));
}

ArgumentChecks::ArgumentChecks(const char* op, const char* lead_name, const Tensor& lead,
                               bool complex_too)
    : op_(op), lead_name_(lead_name), lead_(lead) {
  is_tensor(lead_name, lead);
  if (complex_too &&
      (lead.scalar_type() == at::kComplexFloat || lead.scalar_type() == at::kComplexDouble))
    return;
  check_supported(op, lead_name, lead.scalar_type());
}

void ArgumentChecks::is_tensor(ArgumentName name, const Tensor& tensor) const {
  if (is_plain_and_stored(tensor)) return;
  TORCH_CHECK(tensor.defined(), op_, ": expected a tensor as ", name_of(name), ", got None");
  check_dense(op_, name, tensor);
  check_storage(op_, name, tensor);
}

void ArgumentChecks::on_lead_device(ArgumentName name, const Tensor& tensor) const {
  is_tensor(name, tensor);
  has_lead_device(name, tensor);
}

void ArgumentChecks::like_lead(ArgumentName name, const Tensor& tensor) const {
  is_tensor(name, tensor);
  has_lead_device_and_dtype(name, tensor);
}

void ArgumentChecks::like_result(ArgumentName name, const Tensor& tensor, c10::SymIntArrayRef shape,
                                 at::ScalarType dtype) const {
  on_lead_device(name, tensor);
  has_dtype(name, tensor, dtype, "the result");
  this->shape(name, tensor, shape);
}

void ArgumentChecks::shape(ArgumentName name, const Tensor& tensor,
                           c10::SymIntArrayRef shape) const {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(), expect_equal), op_,
              ": expected ", name_of(name), " of shape ", shape, ", got ", sizes);
}

void ArgumentChecks::writable(ArgumentName name, const Tensor& tensor) const {
  TORCH_CHECK(at::has_internal_overlap(tensor) != at::MemOverlap::Yes, op_,
              ": expected every element of ", name_of(name),
              " to have its own memory, got strides ", tensor.sym_strides());
}

void ArgumentChecks::out(const Tensor& tensor, c10::SymIntArrayRef shape,
                         at::ScalarType dtype) const {
  like_result("out", tensor, shape, dtype);
  writable("out", tensor);
}

void ArgumentChecks::real(ArgumentName name, const at::Scalar& number) const {
  TORCH_CHECK(!number.isComplex(), op_, ": expected a real number as ", name_of(name), ", got ",
              number.toComplexDouble());
}

void ArgumentChecks::result_dtype(at::ScalarType dtype) const {
  const bool can_widen = is_16_bit(lead_.scalar_type());
  TORCH_CHECK(dtype == lead_.scalar_type() || (can_widen && dtype == at::kFloat), op_,
              ": expected out_dtype to be ", name_of(lead_.scalar_type()),
              can_widen ? " or float32" : "", ", got ", name_of(dtype));
}

void ArgumentChecks::has_lead_device_and_dtype(ArgumentName name, const Tensor& tensor) const {
  has_lead_device(name, tensor);
  has_dtype(name, tensor, lead_.scalar_type(), lead_name_);
}

void ArgumentChecks::has_lead_device(ArgumentName name, const Tensor& tensor) const {
  TORCH_CHECK(tensor.device() == lead_.device(), op_, ": expected ", name_of(name), " on ",
              lead_name_, "'s device ", lead_.device(), ", got ", tensor.device());
}

void ArgumentChecks::has_dtype(ArgumentName name, const Tensor& tensor, at::ScalarType dtype,
                               const char* dtype_owner) const {
  TORCH_CHECK(tensor.scalar_type() == dtype, op_, ": expected ", name_of(name), " to have ",
              dtype_owner, "'s dtype ", name_of(dtype), ", got ", name_of(tensor.scalar_type()));
}

}  // namespace torch_ops::ops
