#include "ops/linear_checks.h"

#include <string>

#include "torch_ops/core/activation.h"
#include "torch_ops/core/error.h"
#include "torch_ops/core/plan.h"

namespace torch_ops::ops {
namespace {

std::string name_of(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

std::string name_of(ArgumentName argument) {
  return argument.index ? concat(argument.name, "[", *argument.index, "]") : argument.name;
}

bool is_16_bit(at::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }

// With symbolic sizes this adds a run-time assertion, where a comparison would force a recompile.
bool expect_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

}  // namespace

LinearChecks::LinearChecks(const char* op, const Tensor& x) : op_(op), x_(x) {
  TORCH_CHECK(x.defined(), op, ": expected a tensor as x, got None");
  TORCH_CHECK(x.dim() >= 1, op, ": expected x of shape [..., in], got a scalar");
  const at::ScalarType dtype = x.scalar_type();
  TORCH_CHECK(is_16_bit(dtype) || dtype == at::kFloat || dtype == at::kDouble, op,
              ": expected x to be float16, bfloat16, float32 or float64, got ", name_of(dtype));
}

void LinearChecks::weight(ArgumentName name, const Tensor& weight) const {
  TORCH_CHECK(weight.defined(), op_, ": expected a tensor as ", name_of(name), ", got None");
  TORCH_CHECK(weight.dim() == 2, op_, ": expected ", name_of(name), " of shape [out, in], got ",
              weight.sym_sizes());
  TORCH_CHECK(expect_equal(x_.sym_size(-1), weight.sym_size(1)), op_, ": x has ", x_.sym_size(-1),
              " columns but ", name_of(name), " has ", weight.sym_size(1), " (shapes ",
              x_.sym_sizes(), " and ", weight.sym_sizes(), "). ", name_of(name),
              " is [out, in], as in nn.Linear.");
  beside_x(name, weight, x_.scalar_type(), "x's");
}

void LinearChecks::bias(ArgumentName name, const Tensor& bias, const Tensor& weight) const {
  beside_x(name, bias, x_.scalar_type(), "x's");
  shape(name, bias, weight.sym_sizes().slice(0, 1));
}

void LinearChecks::shape(ArgumentName name, const Tensor& tensor, c10::SymIntArrayRef shape) const {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(), expect_equal), op_,
              ": expected ", name_of(name), " of shape ", shape, ", got ", sizes);
}

void LinearChecks::like_result(ArgumentName name, const Tensor& tensor, c10::SymIntArrayRef shape,
                               at::ScalarType dtype) const {
  beside_x(name, tensor, dtype, "the result's");
  this->shape(name, tensor, shape);
}

void LinearChecks::result_dtype(at::ScalarType dtype) const {
  const bool can_widen = is_16_bit(x_.scalar_type());
  TORCH_CHECK(dtype == x_.scalar_type() || (can_widen && dtype == at::kFloat), op_,
              ": expected out_dtype to be ", name_of(x_.scalar_type()),
              can_widen ? " or float32" : "", ", got ", name_of(dtype));
}

void LinearChecks::activation(std::optional<std::string_view> activation) const {
  if (!activation) return;
  TORCH_CHECK(parse_activation(*activation), op_,
              ": expected activation to be None, 'relu', 'gelu', 'gelu_tanh' or 'silu', got '",
              *activation, "'");
}

void LinearChecks::plan(std::optional<std::string_view> plan) const {
  if (!plan || *plan == kCpuPlan) return;
  try {
    parse_plan(*plan);
  } catch (const Error& error) {
    TORCH_CHECK(false, op_, ": ", error.what());
  }
  TORCH_CHECK(!x_.is_cpu(), op_, ": plan '", *plan, "' needs CUDA tensors, got x on the CPU");
}

void LinearChecks::beside_x(ArgumentName name, const Tensor& tensor, at::ScalarType dtype,
                            const char* dtype_owner) const {
  TORCH_CHECK(tensor.device() == x_.device(), op_, ": expected ", name_of(name), " on x's device ",
              x_.device(), ", got ", tensor.device());
  TORCH_CHECK(tensor.scalar_type() == dtype, op_, ": expected ", name_of(name), " to have ",
              dtype_owner, " dtype ", name_of(dtype), ", got ", name_of(tensor.scalar_type()));
}

}  // namespace torch_ops::ops
