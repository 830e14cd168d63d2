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

// A checkpoint stops recomputing as soon as the last tensor that it needs has been saved. PyTorch's
// products save their inputs before they compute, so the last product is skipped. A Function saves
// only after its forward. To match PyTorch, the Function is therefore applied to a stand-in for the
// result, and the real result is computed afterwards and takes over the stand-in's history. That
// costs time, so it is done only while saved-tensor hooks are active, as in a checkpoint.
inline bool saves_before_computing() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

// A tensor of the result's shape whose strides are all 0, so that it takes next to no memory.
template <class Call>
at::Tensor stand_in_result(const Call& call, c10::SymIntArrayRef shape, at::TensorOptions options) {
  // Hide it from dispatch modes, such as selective checkpointing's, which would cost a trip through
  // Python. Tracing modes do have to see it, and they show in the inputs being subclasses.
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

// Makes a sparse gradient dense, as gather(sparse_grad=True) sends one, and raises for a gradient
// whose storage was freed.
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

// The same for a product. It also checks the call, and refuses what PyTorch cannot honour.
template <class Call>
bool is_left_to_pytorch(const Call& call) {
  if (!needs_pytorchs_operators(call)) return false;
  call.check();
  TORCH_CHECK(!call.batch_invariant && !call.plan, Call::kName,
              ": forward-mode and torch.func derivatives run on PyTorch's kernels, so they take "
              "neither batch_invariant=True nor a plan");
  return true;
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
