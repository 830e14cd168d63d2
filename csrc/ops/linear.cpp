// The schemas of linear, the checks that every device shares, and the Meta implementation.
#include "ops/linear.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <string>

#include "torch_ops/core/error.h"
#include "torch_ops/core/plan.h"

namespace torch_ops::ops {
namespace {

std::string name_of(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

// With symbolic sizes this adds a run-time assertion, where a comparison would force a recompile.
bool expect_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

void check_beside_x(const char* name, const Tensor& tensor, const Tensor& x, at::ScalarType dtype,
                    const char* dtype_owner) {
  TORCH_CHECK(tensor.device() == x.device(), "linear: expected ", name, " on x's device ",
              x.device(), ", got ", tensor.device());
  TORCH_CHECK(tensor.scalar_type() == dtype, "linear: expected ", name, " to have ", dtype_owner,
              " dtype ", name_of(dtype), ", got ", name_of(tensor.scalar_type()));
}

void check_shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef shape) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(), expect_equal),
              "linear: expected ", name, " of shape ", shape, ", got ", sizes);
}

void check_dtypes(const LinearCall& call) {
  const at::ScalarType dtype = call.x.scalar_type();
  const bool is_16_bit = dtype == at::kHalf || dtype == at::kBFloat16;
  TORCH_CHECK(is_16_bit || dtype == at::kFloat || dtype == at::kDouble,
              "linear: expected x to be float16, bfloat16, float32 or float64, got ",
              name_of(dtype));
  const at::ScalarType result = call.result_dtype();
  TORCH_CHECK(result == dtype || (is_16_bit && result == at::kFloat),
              "linear: expected out_dtype to be ", name_of(dtype), is_16_bit ? " or float32" : "",
              ", got ", name_of(result));
}

void check_plan_name(std::optional<std::string_view> plan) {
  if (!plan || *plan == kCpuPlan) return;
  try {
    parse_plan(*plan);
  } catch (const Error& error) {
    TORCH_CHECK(false, "linear: ", error.what());
  }
}

Tensor linear_meta(const LinearCall& call) {
  call.check();
  return at::empty_symint(call.result_shape(), call.x.options().dtype(call.result_dtype()));
}

void linear_out_meta(const LinearCall& call, const Tensor& out) { call.check(&out); }

template <class Signature>
auto find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace

at::SymDimVector LinearCall::result_shape() const {
  at::SymDimVector shape(x.sym_sizes());
  shape.back() = weight.sym_size(0);
  return shape;
}

Activation LinearCall::parsed_activation() const {
  if (!activation) return Activation::kNone;
  const std::optional<Activation> parsed = parse_activation(*activation);
  TORCH_CHECK(parsed, "linear: expected activation to be None, 'relu', 'gelu', 'gelu_tanh' or ",
              "'silu', got '", *activation, "'");
  return parsed.value_or(Activation::kNone);
}

void LinearCall::check(const Tensor* out) const {
  TORCH_CHECK(x.defined() && weight.defined(), "linear: expected a tensor as ",
              x.defined() ? "weight" : "x", ", got None");
  TORCH_CHECK(x.dim() >= 1, "linear: expected x of shape [..., in], got a scalar");
  TORCH_CHECK(weight.dim() == 2, "linear: expected weight of shape [out, in], got ",
              weight.sym_sizes());
  TORCH_CHECK(expect_equal(x.sym_size(-1), weight.sym_size(1)), "linear: x has ", x.sym_size(-1),
              " columns but weight has ", weight.sym_size(1), " (shapes ", x.sym_sizes(), " and ",
              weight.sym_sizes(), "). weight is [out, in], as in nn.Linear.");
  check_dtypes(*this);
  check_beside_x("weight", weight, x, x.scalar_type(), "x's");
  if (has_bias()) {
    check_beside_x("bias", *bias, x, x.scalar_type(), "x's");
    check_shape("bias", *bias, weight.sym_sizes().slice(0, 1));
  }
  if (has_residual()) {
    check_beside_x("residual", *residual, x, result_dtype(), "the result's");
    check_shape("residual", *residual, result_shape());
  }
  if (out != nullptr) {
    check_beside_x("out", *out, x, result_dtype(), "the result's");
    check_shape("out", *out, result_shape());
    TORCH_CHECK(at::has_internal_overlap(*out) != at::MemOverlap::Yes,
                "linear: expected every element of out to have its own memory, got strides ",
                out->sym_strides());
  }
  static_cast<void>(parsed_activation());
  check_plan_name(plan);
}

void LinearCall::check_cpu_plan() const {
  const std::string_view name = plan.value_or(kCpuPlan);
  TORCH_CHECK(name == kCpuPlan, "linear: plan '", name, "' needs CUDA tensors, got x on the CPU");
}

Tensor LinearCall::dispatch() const {
  static const auto op =
      find_operator<decltype(with_linear_signature<linear_meta>)>("torch_ops::linear");
  return op.call(x, weight, bias, activation, residual, out_dtype, batch_invariant, plan);
}

void LinearCall::dispatch_out(const Tensor& out) const {
  static const auto op =
      find_operator<decltype(with_linear_out_signature<linear_out_meta>)>("torch_ops::linear_out");
  op.call(out, x, weight, bias, activation, residual, out_dtype, batch_invariant, plan);
}

TORCH_LIBRARY(torch_ops, library) {
  // No argument is keyword-only: PyTorch's vmap and DTensor rules cannot take such tensors.
  const std::string arguments =
      "Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? residual=None, "
      "ScalarType? out_dtype=None, bool batch_invariant=False, str? plan=None";
  const std::vector tags{at::Tag::pt2_compliant_tag};
  library.def(("linear(" + arguments + ") -> Tensor").c_str(), tags);
  library.def(("linear_out(Tensor(a!) out, " + arguments + ") -> ()").c_str(), tags);
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  library.impl("linear", TORCH_FN(with_linear_signature<linear_meta>));
  library.impl("linear_out", TORCH_FN(with_linear_out_signature<linear_out_meta>));
}

}  // namespace torch_ops::ops
