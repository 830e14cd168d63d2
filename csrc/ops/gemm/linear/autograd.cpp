// Gradients of the linear operators with dense weights.
#include "ops/gemm/linear/autograd.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/linear.h>
#include <torch/library.h>

#include "ops/binding/storage_check.h"
#include "torch_ops/core/gemm/cublaslt_split_k.h"

namespace torch_ops::ops::linear {
namespace {

// left @ right. PyTorch's own product could drop terms: see cublaslt_split_k.h.
Tensor gradient_matmul(const Tensor& left, const Tensor& right) {
  return dispatch(LinearCall{left, right.t(), kNoTensor, {}, kNoTensor, {}, false, {}});
}

// The product sums over K, and its derivatives over M and N.
bool pytorch_may_drop_terms(const LinearCall& call) {
  if (!call.x.is_cuda()) return false;
  const std::array lengths{as_matrix(call.x).sym_size(0), call.weight.sym_size(0),
                           call.weight.sym_size(1)};
  return std::ranges::any_of(lengths, [](const c10::SymInt& length) {
    const std::optional<std::int64_t> known = length.maybe_as_int();
    return !known || cublaslt::may_drop_terms(*known);
  });
}

class DenseWeight {
 public:
  struct LinearFunction : LinearGradients<DenseWeight> {};
  struct GatedFunction : GatedGradients<DenseWeight> {};

  static void save(AutogradContext* /*context*/, const char* /*key*/, const LinearCall& /*layer*/) {
  }
  DenseWeight(AutogradContext* /*context*/, const char* /*key*/, const Tensor& saved)
      : weight_(saved) {}

  [[nodiscard]] Tensor sums(const Tensor& x, const std::optional<Tensor>& bias) const {
    const at::ScalarType wide = at::toOpMathType(x.scalar_type());
    return dispatch(LinearCall{x, weight_, bias, {}, {}, wide, false, {}});
  }

  [[nodiscard]] Tensor input_gradient(const Tensor& grad) const {
    return gradient_matmul(grad, weight_);
  }

  // The wide product forgoes the tensor cores. It is for an epilogue, so that the result is rounded
  // once, and for lengths at which the 16-bit one cannot be trusted.
  static Tensor by_pytorch(const LinearCall& layer, bool is_factor) {
    const at::ScalarType dtype = layer.result_dtype();
    const bool widens =
        is_factor || layer.activation || layer.has_residual() || pytorch_may_drop_terms(layer);
    return computed_in(widens ? at::toOpMathType(dtype) : dtype, layer);
  }

 private:
  const Tensor& weight_;
};

}  // namespace

Tensor weight_gradient(const Tensor& grad, const Tensor& x) {
  check_storage(kBackward, "x", x);
  return gradient_matmul(as_matrix(grad).t(), as_matrix(x));
}

Tensor computed_in(at::ScalarType dtype, const LinearCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor bias = call.has_bias() ? call.bias->to(dtype) : Tensor();
  const Tensor result = activated(call.parsed_activation(),
                                  at::linear(call.x.to(dtype), call.weight.to(dtype), bias));
  return call.has_residual() ? result + *call.residual : result;
}

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  implement_autograd<DenseWeight, LinearCall, GatedCall, MultiCall>(library);
}

}  // namespace torch_ops::ops::linear
