// Gradients of the linear operators with dense weights.
#include "ops/gemm/linear/autograd.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/linear.h>
#include <torch/library.h>

#include "ops/binding/storage_check.h"
#include "ops/gemm/linear/joined_siblings.h"
#include "ops/gemm/linear/training.h"
#include "torch_ops/core/gemm/cublaslt_split_k.h"

namespace torch_ops::ops::linear {
namespace {

// Whether PyTorch's product could meet the fault in cublaslt_split_k.h. It sums over K, and its
// derivatives over M and N.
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

  static Tensor summed_input_gradient(const DenseWeight& gate, const Tensor& gate_grad,
                                      const DenseWeight& up, const Tensor& up_grad) {
    return linear::summed_input_gradient({gate_grad, up_grad}, {gate.weight_, up.weight_});
  }

  // A float32 product forgoes the tensor cores, so it is used only where needed: before an
  // epilogue, so that the result is rounded once, and where the 16-bit one may drop terms.
  static Tensor by_pytorch(const LinearCall& layer, bool is_factor) {
    const at::ScalarType dtype = layer.result_dtype();
    const bool widens =
        is_factor || layer.activation || layer.has_residual() || pytorch_may_drop_terms(layer);
    return computed_in(widens ? at::toOpMathType(dtype) : dtype, layer);
  }

 private:
  const Tensor& weight_;
};

template <class Call>
bool is_in_backward_graph(const Call& call) {
  return call.any_input(is_differentiated) && !needs_pytorchs_operators(call);
}

template <class Call>
bool should_keep_slopes(const Call& call, const Tensor& weight) {
  return !call.plan && is_in_backward_graph(call) &&
         !call.any_input([](const Tensor& input) { return !is_plain(input); }) &&
         keeps_slopes(call.x, weight, call.batch_invariant);
}

Tensor dense_autograd(const LinearCall& call) {
  if (!call.activation || call.result_dtype() != call.x.scalar_type() ||
      !should_keep_slopes(call, call.weight)) {
    return linear_autograd<DenseWeight>(call);
  }
  call.check();
  const SlopesCall keeping{call.x,          call.weight,   kNoTensor,           call.bias,
                           call.activation, call.residual, call.batch_invariant};
  return record<DenseWeight>(call, dispatch_below_autograd(keeping));
}

Tensor dense_gated_autograd(const GatedCall& call) {
  if (!should_keep_slopes(call, call.gate_weight)) return gated_autograd<DenseWeight>(call);
  call.check();
  const std::optional<Tensor> up_weight = call.up_weight;
  const SlopesCall keeping{call.x,          call.gate_weight, up_weight,           kNoTensor,
                           call.activation, kNoTensor,        call.batch_invariant};
  return record<DenseWeight>(call, dispatch_below_autograd(keeping));
}

std::vector<Tensor> dense_multi_autograd(const MultiCall& call) {
  return is_in_backward_graph(call) && joins_input_gradients(call)
             ? joined_siblings(call)
             : multi_autograd<DenseWeight>(call);
}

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
  implement<LinearCall, dense_autograd, dispatch_out_undifferentiated<LinearCall>>(library);
  implement<GatedCall, dense_gated_autograd>(library);
  implement<MultiCall, dense_multi_autograd>(library);
  implement<SlopesCall, dispatch_below_autograd<SlopesCall>>(library);
}

}  // namespace torch_ops::ops::linear
