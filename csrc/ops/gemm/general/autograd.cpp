// gemm's gradients and its autocast rule, which is addmm's.
#include "ops/binding/autocast.h"
#include "ops/binding/differentiation.h"
#include "ops/binding/storage_check.h"
#include "ops/gemm/general/call.h"

namespace torch_ops::ops::gemm {
namespace {

// Not flatten, which batched gradients do not support.
Tensor merged_with_next(const Tensor& tensor, std::int64_t dim) {
  at::SymDimVector shape(tensor.sym_sizes());
  auto* const first = shape.end() + dim;
  first[1] *= first[0];
  shape.erase(first);
  return tensor.reshape_symint(shape);
}

// alpha * left @ right, as the gradient of an operand of this shape. If that operand was broadcast
// along a batch dimension, the gradient has to be summed over it. Such a dimension is merged into
// K, so that the terms of that sum are never rounded or stored.
Tensor gradient_product(Tensor left, Tensor right, const at::Scalar& alpha,
                        c10::SymIntArrayRef shape) {
  const auto is_one = [](c10::SymIntArrayRef sizes, std::int64_t dim) {
    return -dim > std::ssize(sizes) || TORCH_GUARD_OR_FALSE(sizes.end()[dim].sym_eq(1));
  };
  for (std::int64_t dim = -3; -dim <= std::min(left.dim(), right.dim()); --dim) {
    if (!is_one(shape, dim) || is_one(left.sym_sizes(), dim)) continue;
    left = merged_with_next(left.movedim(dim, -2), -2).unsqueeze(dim);
    right = merged_with_next(right.movedim(dim, -3), -3).unsqueeze(dim);
  }
  return dispatch(GemmCall{left, right, std::nullopt, alpha, 0});
}

class GemmFunction : public torch::autograd::Function<GemmFunction> {
  static constexpr const char* kBackward = "gemm's backward";

 public:
  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                        const std::optional<Tensor>& /*c*/, const GemmCall* call,
                        const Tensor* result) {
    context->save_for_backward(
        {b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor()});
    context->saved_data["alpha"] = call->alpha;
    context->saved_data["a_shape"] = a.sym_sizes();
    context->saved_data["b_shape"] = b.sym_sizes();
    if (call->has_c()) context->saved_data["beta"] = call->beta;
    return adopt_result(context, *result);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list result(5);
    if (!grads[0].defined()) return result;
    const variable_list saved = context->get_saved_variables();
    const Tensor& a = saved[0];
    const Tensor& b = saved[1];
    const Tensor grad = readable_gradient(kBackward, grads[0]);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::Scalar alpha = context->saved_data["alpha"].toScalar();
    const auto a_shape = context->saved_data["a_shape"].toSymIntVector();
    const auto b_shape = context->saved_data["b_shape"].toSymIntVector();
    const bool a_is_row = a_shape.size() == 1;
    const bool b_is_column = b_shape.size() == 1;
    Tensor grad_matrices = b_is_column ? grad.unsqueeze(-1) : grad;
    if (a_is_row) grad_matrices = grad_matrices.unsqueeze(-2);

    if (context->needs_input_grad(0)) {
      check_storage(kBackward, "b", b);
      const Tensor b_transposed = b_is_column ? b.unsqueeze(0) : b.mT();
      result[0] = gradient_product(grad_matrices, b_transposed, alpha, a_shape);
    }
    if (context->needs_input_grad(1)) {
      check_storage(kBackward, "a", a);
      const Tensor a_transposed = a_is_row ? a.unsqueeze(1) : a.mT();
      result[1] = gradient_product(a_transposed, grad_matrices, alpha, b_shape);
      if (b_is_column) result[1] = result[1].squeeze(-1);
    }
    // The engine sums it down to c's shape.
    if (context->saved_data.count("beta") > 0 && context->needs_input_grad(2)) {
      result[2] = grad.mul(context->saved_data["beta"].toScalar());
    }
    return result;
  }
};

Tensor gemm_autograd(const GemmCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (needs_pytorchs_operators(call)) {
    std::ignore = call.check();
    return call.by_pytorch().to(call.a.scalar_type());
  }
  const auto record = [&](const Tensor& result) {
    return GemmFunction::apply(call.a, call.b, call.c, &call, &result);
  };
  if (!saves_before_computing()) return record(dispatch_below_autograd(call));
  const Tensor stand_in = record(stand_in_result(call, call.check(), call.a.options()));
  return with_history_of(stand_in, dispatch_below_autograd(call));
}

}  // namespace

template <class Next>
auto with_autocast(const GemmCall& call, c10::DeviceType device, Next next) {
  const auto cast = [&](const auto& tensor) { return to_autocast_dtype(tensor, device); };
  return next(GemmCall{cast(call.a), cast(call.b), cast(call.c), call.alpha, call.beta});
}

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  implement<GemmCall, gemm_autograd, dispatch_out_undifferentiated<GemmCall>>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) {
  implement_autocast<c10::kCPU, GemmCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) {
  implement_autocast<c10::kCUDA, GemmCall>(library);
}

}  // namespace torch_ops::ops::gemm
