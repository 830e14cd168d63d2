// What the operators' autograd layers share. A Call has any_input(test), which says whether
// one of its tensors passes the test.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/binding/operator.h"
#include "ops/binding/storage_check.h"

namespace torch_ops::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

inline bool has_tangent(const at::Tensor& tensor) { return tensor._fw_grad(0).defined(); }

inline bool is_differentiated(const at::Tensor& tensor) {
  return (tensor.requires_grad() && at::GradMode::is_enabled()) || has_tangent(tensor);
}

template <class Call>
auto dispatch_below_autograd(const Call& call) {
  const at::AutoDispatchBelowADInplaceOrView below;
  return dispatch(call);
}

// PyTorch's products save their inputs before they compute, so a checkpoint that runs again can
// stop short of its last one. A Function saves only after its forward. So where saving has hooks,
// as in a checkpoint, the Function gets a stand-in, and the result is computed afterwards and takes
// over its history. Elsewhere that would only cost time.
inline bool saves_before_computing() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

template <class Call>
at::Tensor stand_in_result(const Call& call, c10::SymIntArrayRef shape, at::TensorOptions options) {
  // A dispatch mode, such as selective checkpointing's, would cost a trip through Python. Only
  // those that trace need to see the stand-in, and their tensors are subclasses.
  const bool has_subclass = call.any_input(
      [](const at::Tensor& input) { return input.key_set().has_any(c10::python_ks); });
  const c10::impl::ExcludeDispatchKeyGuard no_modes(has_subclass ? c10::DispatchKeySet()
                                                                 : c10::python_ks);
  return at::empty_strided_symint(shape, at::SymDimVector(shape.size(), 0), options);
}

// Ends the forward of a Function that is handed its result, or a stand-in.
inline at::Tensor adopt_result(AutogradContext* context, const at::Tensor& result) {
  context->set_materialize_grads(false);  // A stand-in's zeros would lack the result's subclass.
  return result;
}

inline at::Tensor with_history_of(const at::Tensor& stand_in, at::Tensor result) {
  if (stand_in.requires_grad()) {
    torch::autograd::impl::set_gradient_edge(result,
                                             torch::autograd::impl::gradient_edge(stand_in));
  }
  return result;
}

// It may be sparse, as gather(sparse_grad=True) sends it, or have lost its storage.
inline at::Tensor readable_gradient(const char* op, const at::Tensor& grad) {
  if (grad.layout() != at::kStrided) return grad.to_dense();
  check_storage(op, "the gradient", grad);
  return grad;
}

// A Function written in C++ has no forward mode, and torch.func refuses it. There PyTorch's own
// operators have to take the whole call.
template <class Call>
bool needs_pytorchs_operators(const Call& call) {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode) ||
         call.any_input(has_tangent);
}

// As in PyTorch, the out= forms have no derivative.
template <class Call>
void dispatch_out_undifferentiated(const Call& call, const at::Tensor& out) {
  TORCH_CHECK(!call.any_input(is_differentiated) && !is_differentiated(out), call.name(),
              ": out= does not support automatic differentiation, but an argument requires "
              "grad. Omit out=, or use torch.no_grad().");
  const at::AutoDispatchBelowAutograd below;
  dispatch(call, out);
}

}  // namespace torch_ops::ops
