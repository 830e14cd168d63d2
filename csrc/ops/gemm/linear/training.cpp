#include "ops/gemm/linear/training.h"

#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "ops/binding/differentiation.h"
#include "ops/gemm/linear/cuda.h"
#include "ops/gemm/linear/route.h"
#include "torch_ops/core/gemm/linear_group.h"
#include "torch_ops/core/gemm/sm90/segments.h"

namespace torch_ops::ops::linear {
namespace {

using Modes = c10::impl::TorchDispatchModeTLS;

// With fewer rows, a product's time goes into reading its weight, which the decoding kernels do
// best.
bool has_training_rows(const Tensor& x) {
  constexpr std::int64_t kMostDecodeRows = 128;
  return is_plain(x) && x.dim() > 1 && x.numel() > kMostDecodeRows * x.size(-1);
}

// The shortcuts are off while tracing, so that the graph has the public operators, and inside a
// checkpoint: both its passes must save the same tensors, and a selective one would keep the slopes
// along with the product.
bool is_recorded_or_replayed() {
  return Modes::get_mode(c10::impl::TorchDispatchModeKey::PROXY) || saves_before_computing();
}

}  // namespace

bool is_plain(const Tensor& tensor) { return !tensor.key_set().has_any(at::kTensorSubclassLike); }

bool keeps_slopes(const Tensor& x, const Tensor& weight, bool batch_invariant) {
  if (!has_training_rows(x) || !is_plain(weight) || weight.dim() != 2 || weight.numel() == 0 ||
      is_recorded_or_replayed()) {
    return false;
  }
  if (batch_invariant && sm90::invariant_segments(weight.size(0), weight.size(1)) > 1) return false;
  const c10::DeviceType device = x.device().type();
  const bool is_cast =
      x.is_cuda() && x.scalar_type() == at::kFloat && at::autocast::is_autocast_enabled(device);
  const at::ScalarType dtype = is_cast ? at::autocast::get_autocast_dtype(device) : x.scalar_type();
  const Backend backend = linear_route(x.device(), dtype, false, false).backend;
  return backend == Backend::kHopper || backend == Backend::kCpu;
}

bool may_change_with_its_gradient(const Tensor& weight) {
  if (!weight.is_leaf()) return true;  // Such as a view of FSDP's flat parameter.
  const auto* meta = torch::autograd::impl::get_autograd_meta(weight);
  if (meta == nullptr) return false;
  const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(weight);
  return !meta->hooks_.empty() || meta->post_acc_grad_hooks_ != nullptr ||
         (accumulator && !(accumulator->pre_hooks().empty() && accumulator->post_hooks().empty()));
}

bool joins_input_gradients(const MultiCall& call) {
  return call.x.requires_grad() && has_training_rows(call.x) && call.weights.size() > 1 &&
         !call.any_input([](const Tensor& input) { return !is_plain(input); }) &&
         !is_recorded_or_replayed() &&
         std::ranges::none_of(call.weights, may_change_with_its_gradient);
}

Tensor gradient_matmul(const Tensor& left, const Tensor& right) {
  return dispatch(LinearCall::product(left, right.t()));
}

Tensor summed_input_gradient(at::TensorList grads, at::TensorList weights) {
#ifdef TORCH_OPS_WITH_CUDA
  // The summed launch bypasses the dispatcher, so autograd and dispatch modes must be off.
  if (grads.size() > 1 && grads.size() <= kMaxLayers && grads[0].is_cuda() &&
      !at::GradMode::is_enabled() && Modes::stack_len() == 0 &&
      std::ranges::all_of(grads, has_training_rows) && std::ranges::all_of(weights, is_plain)) {
    if (Tensor sum = try_summed_cuda(grads, weights); sum.defined()) return sum;
  }
#endif
  Tensor sum = gradient_matmul(grads[0], weights[0]);
  for (std::size_t i = 1; i < grads.size(); ++i) sum = sum + gradient_matmul(grads[i], weights[i]);
  return sum;
}

}  // namespace torch_ops::ops::linear
