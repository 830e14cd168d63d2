// Gradients of the packed operators. A packed weight gets none. Only forward mode and torch.func,
// which run on PyTorch's own operators, unpack a whole weight.
#include "ops/gemm/linear/autograd.h"

#include <ATen/OpMathType.h>
#include <torch/library.h>

#include "ops/gemm/packed/call.h"
#include "ops/gemm/packed/scaled_rows.h"

namespace torch_ops::ops::linear {
namespace {

// The quantized x, with the derivative of x itself.
Tensor straight_through(const PackedCall& layer, at::ScalarType wide) {
  const Tensor& x = layer.x;
  const auto [values, scales] = quantized_rows(x.detach(), layer.layout().format, wide);
  return (scales.defined() ? values * scales : values) + (x - x.detach());
}

class PackedWeight {
 public:
  struct LinearFunction : LinearGradients<PackedWeight> {};
  struct GatedFunction : GatedGradients<PackedWeight> {};

  static void save(AutogradContext* context, const char* key, const PackedCall& layer) {
    context->saved_data[key] = layer.format;
    context->saved_data["quantize_x"] = layer.quantize_x;
  }
  PackedWeight(AutogradContext* context, const char* key, const Tensor& saved)
      : weight_(saved),
        format_(context->saved_data[key].toIntVector()),
        quantize_x_(context->saved_data["quantize_x"].toBool()) {}

  [[nodiscard]] Tensor sums(const Tensor& x, const std::optional<Tensor>& bias) const {
    const at::ScalarType wide = at::toOpMathType(x.scalar_type());
    return dispatch(PackedCall{x, weight_, format_, bias, {}, {}, wide, false, {}, quantize_x_});
  }

  [[nodiscard]] Tensor input_gradient(const Tensor& grad) const {
    return dispatch(TransposedCall{grad, weight_, format_});
  }

  static Tensor summed_input_gradient(const PackedWeight& gate, const Tensor& gate_grad,
                                      const PackedWeight& up, const Tensor& up_grad) {
    return gate.input_gradient(gate_grad) + up.input_gradient(up_grad);
  }

  // Always wide, since the weight may overflow x's dtype.
  static Tensor by_pytorch(const PackedCall& layer, bool /*is_factor*/) {
    const at::ScalarType wide = at::toOpMathType(layer.x.scalar_type());
    const Tensor x = layer.quantize_x ? straight_through(layer, wide) : layer.x;
    const Tensor weight = dispatch(UnpackCall{layer.weight, layer.format, wide});
    return computed_in(wide,
                       {x, weight, layer.bias, layer.activation, layer.residual, {}, false, {}});
  }

 private:
  const Tensor& weight_;
  std::vector<std::int64_t> format_;
  bool quantize_x_;
};

class TransposedFunction : public torch::autograd::Function<TransposedFunction> {
  static constexpr int kArguments = 2;

 public:
  static Tensor forward(AutogradContext* context, const Tensor& /*grad*/,
                        const TransposedCall* call) {
    context->save_for_backward({call->weight});
    context->saved_data["format"] = call->format;
    return dispatch_below_autograd(*call);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    variable_list result(kArguments);
    const Tensor grad = readable_gradient(kBackward, grads[0]);
    const Tensor weight = context->get_saved_variables()[0];
    const std::vector<std::int64_t> format = context->saved_data["format"].toIntVector();
    result[0] = dispatch(PackedCall{grad, weight, format, {}, {}, {}, {}, false, {}, false});
    return result;
  }
};

Tensor transposed_autograd(const TransposedCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (!needs_pytorchs_operators(call)) return TransposedFunction::apply(call.grad, &call);
  call.check();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType wide = at::toOpMathType(call.grad.scalar_type());
  const Tensor weight = dispatch(UnpackCall{call.weight, call.format, wide});
  return call.grad.to(wide).matmul(weight).to(call.grad.scalar_type());
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  implement<PackedCall, linear_autograd<PackedWeight, PackedCall>,
            dispatch_out_undifferentiated<PackedCall>>(library);
  implement<PackedGatedCall, gated_autograd<PackedWeight, PackedGatedCall>>(library);
  implement<PackedMultiCall, multi_autograd<PackedWeight, PackedMultiCall>>(library);
  implement<TransposedCall, transposed_autograd>(library);
  implement<UnpackCall, dispatch_below_autograd<UnpackCall>>(library);
}

}  // namespace torch_ops::ops::linear
