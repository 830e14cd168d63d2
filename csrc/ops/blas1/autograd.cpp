// Gradients of the level-1 operators, and autocast, which widens mixed vectors as PyTorch's do.
#include <ATen/OpMathType.h>
#include <ATen/ops/promote_types.h>

#include "ops/binding/differentiation.h"
#include "ops/binding/storage_check.h"
#include "ops/blas1/call.h"

namespace torch_ops::ops::blas1 {
namespace {

Tensor scaled(const Tensor& x, NumberOrTensor a) {
  return dispatch(AxpyCall{nullptr, std::move(a), x});
}

// These Functions' forwards compute nothing: they are handed the result, and record the history.
class AxpyFunction : public torch::autograd::Function<AxpyFunction> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& x, const std::optional<Tensor>& a,
                        const std::optional<Tensor>& y, const AxpyCall* call,
                        const Tensor* result) {
    const bool a_needs_grad = a && a->requires_grad();
    context->save_for_backward(
        {a_needs_grad ? x : Tensor(), a && (a_needs_grad || x.requires_grad()) ? *a : Tensor()});
    if (!a) context->saved_data["a"] = std::get<at::Scalar>(call->a);
    context->saved_data["has_y"] = y.has_value();
    return *result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& x = saved[0];
    const Tensor& a = saved[1];
    const bool has_y = context->saved_data["has_y"].toBool();
    const char* op = has_y ? "saxpy's backward" : "scale's backward";
    const Tensor grad = readable_gradient(op, grads[0]);
    variable_list result(5);
    if (context->needs_input_grad(0)) {
      check_storage(op, "a", a);
      result[0] = a.defined() ? scaled(grad, a) : scaled(grad, context->saved_data["a"].toScalar());
    }
    if (x.defined() && context->needs_input_grad(1)) {
      check_storage(op, "x", x);
      const Tensor flat_grad = grad.flatten();
      const DotCall sum{flat_grad, x.flatten(), at::toOpMathType(x.scalar_type())};
      result[1] = dispatch(sum).to(a.options()).reshape_as(a);
    }
    if (has_y) result[2] = grad;
    return result;
  }
};

class DotFunction : public torch::autograd::Function<DotFunction> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& y,
                        const Tensor* result) {
    context->save_for_backward(
        {y.requires_grad() ? x : Tensor(), x.requires_grad() ? y : Tensor()});
    return *result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    variable_list result(3);
    const auto times_gradient = [&](const char* name, const Tensor& vector) {
      check_storage("dot's backward", name, vector);
      return scaled(vector, readable_gradient("dot's backward", grads[0]));
    };
    if (context->needs_input_grad(0)) result[0] = times_gradient("y", saved[1]);
    if (context->needs_input_grad(1)) result[1] = times_gradient("x", saved[0]);
    return result;
  }
};

Tensor axpy_autograd(const AxpyCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (needs_pytorchs_operators(call)) {
    call.check(/*in_place=*/false);
    return call.by_pytorch().to(call.x.scalar_type());
  }
  const auto if_given = [](const Tensor* tensor) {
    return tensor != nullptr ? std::optional(*tensor) : std::nullopt;
  };
  const Tensor result = dispatch_below_autograd(call);
  return AxpyFunction::apply(call.x, if_given(call.a_tensor()), if_given(call.y), &call, &result);
}

void axpy_in_place_autograd(const AxpyCall& call) {
  if (!call.any_input(is_differentiated)) {
    const at::AutoDispatchBelowAutograd below;
    return dispatch_in_place(call);
  }
  call.check(/*in_place=*/true);
  // The gradients need x and a as they were, and either may be part of what is written.
  const Tensor* a = call.a_tensor();
  const Tensor result =
      axpy_autograd({call.y, a != nullptr ? a->clone() : call.a,
                     a != nullptr && a->requires_grad() ? call.x.clone() : call.x});
  call.target().copy_(result);  // Which brings PyTorch's rules for leaves and views.
}

Tensor dot_autograd(const DotCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  if (needs_pytorchs_operators(call)) {
    call.check();
    return call.by_pytorch();
  }
  const Tensor result = dispatch_below_autograd(call);
  return DotFunction::apply(call.x, call.y, &result);
}

Tensor widened_to_fit(const Tensor& tensor, const Tensor& other) {
  if (!is_supported(tensor.scalar_type()) || !is_supported(other.scalar_type())) return tensor;
  const at::ScalarType wider = at::promote_types(tensor.scalar_type(), other.scalar_type());
  return cast_if_stored(tensor, [&](const Tensor& stored) { return stored.to(wider); });
}

Tensor saxpy_autocast(const AxpyCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard below(c10::autocast_dispatch_keyset);
  const Tensor y = widened_to_fit(*call.y, call.x);
  return dispatch(AxpyCall{&y, call.a, widened_to_fit(call.x, y)});
}

void saxpy_in_place_autocast(const AxpyCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard below(c10::autocast_dispatch_keyset);
  dispatch_in_place({call.y, call.a, widened_to_fit(call.x, *call.y)});
}

Tensor dot_autocast(const DotCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard below(c10::autocast_dispatch_keyset);
  return dispatch(
      DotCall{widened_to_fit(call.x, call.y), widened_to_fit(call.y, call.x), call.out_dtype});
}

void register_widening(torch::Library& library) {
  implement_saxpy<saxpy_autocast, saxpy_in_place_autocast>(library);
  implement<DotCall, dot_autocast>(library);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  implement_all<axpy_autograd, axpy_in_place_autograd, dot_autograd>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) { register_widening(library); }

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) { register_widening(library); }

}  // namespace torch_ops::ops::blas1
