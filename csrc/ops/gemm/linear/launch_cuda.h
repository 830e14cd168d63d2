// Tensors become a LinearGroup and pointers, and the kernel library does the rest.
#pragma once

#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/binding/launching_cuda.h"
#include "ops/binding/tensor_layout.h"
#include "ops/gemm/linear/call.h"
#include "ops/gemm/linear/questions.h"
#include "torch_ops/core/gemm/packed_layout.h"
#include "torch_ops/core/gemm/sm90/launch_shape.h"
#include "torch_ops/gemm.h"

namespace torch_ops::ops::linear {

// One launch as the kernel library takes it. An input whose strides it cannot take is copied.
class Launch {
 public:
  // Takes what all layers share: x and the call's options. add() then adds each layer.
  template <class Call>
  explicit Launch(const Call& call, const char* op = Call::kName)
      : op_(op),
        device_(call.x.device()),
        stream_(c10::cuda::getCurrentCUDAStream(call.x.get_device())),
        plan_name_(call.plan) {
    const at::IntArrayRef sizes = call.x.sizes();
    shared_.m = c10::multiply_integers(sizes.begin(), sizes.end() - 1);
    shared_.k = sizes.back();
    check_k(op_, shared_.k);
    shared_.dtype = to_dtype(call.x.scalar_type());
    shared_.batch_invariant = call.batch_invariant;
    if constexpr (requires { call.quantize_x; }) shared_.quantize_x = call.quantize_x;
    shared_.allow_tf32 = allows_tf32(call.x);
    x_ = lower(call.x, Transposed::kAllowed, shared_.x);
  }

  // Without `out`, the layer is planned for a new, contiguous result.
  template <OneLayer Call>
  void add(const Call& call, const Tensor* out = nullptr) {
    LinearProblem& layer = layers_.emplace_back(shared_);
    LinearPointers& pointers = pointers_.emplace_back();
    layer.out_dtype = to_dtype(call.result_dtype());
    layer.activation = call.parsed_activation();
    pointers.x = x_;
    if constexpr (requires { call.format; }) {
      pointers.weight = lower_packed(call.weight, call.layout(), layer);
    } else {
      layer.n = call.weight.size(0);
      pointers.weight = lower(call.weight, Transposed::kAllowed, layer.weight);
    }
    if (call.has_bias()) pointers.bias = lower(*call.bias, Transposed::kRefused, layer.bias);
    if (call.has_residual()) {
      pointers.residual = lower(*call.residual, Transposed::kRefused, layer.residual);
    }
    layer.out = MatrixLayout::of(nullptr, layer.n, layer.out_dtype);
    if (out != nullptr) {
      layer.out = matrix_layout(*out, Transposed::kRefused).value();
      pointers.out = out->mutable_data_ptr();
    }
  }

  void add(const GatedLayer auto& call, const Tensor* out = nullptr) {
    add(call.gate(), out);
    add(call.up());
    is_gated_ = true;
  }

  // A product with an x of its own, which is added to the first layer's.
  void add_term(const LinearCall& call, const Tensor& out) {
    shared_.k = call.x.size(-1);
    x_ = lower(call.x, Transposed::kAllowed, shared_.x);
    add(call, &out);
    is_summed_ = true;
  }

  // Takes a contiguous tensor for each layer that has been added.
  void keep_slopes(at::TensorList slopes) {
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      layers_[i].keeps_slope = true;
      pointers_[i].slope = slopes[i].mutable_data_ptr();
    }
  }

  [[nodiscard]] std::size_t layer_count() const { return layers_.size(); }

  // Why no plan of the Hopper kernel can run it, or null.
  [[nodiscard]] const char* sm90_obstacle() const {
    return sm90::obstacle(group(), describe_device(stream_));
  }

  [[nodiscard]] std::shared_ptr<const PreparedLinear> prepare() const {
    auto prepared = naming_the_op(op_, [&] {
      return prepare_linear(group(), stream_,
                            plan_name_ ? std::optional(parse_plan(*plan_name_)) : std::nullopt);
    });
    if (prepared->tuned_only_for_other_gpus) {
      TORCH_WARN_ONCE("torch_ops: the tuning cache is for another GPU than this ",
                      describe_device(stream_).name, ", so the default plans are used.");
    }
    return prepared;
  }

  [[nodiscard]] std::vector<std::string> plan_names() const {
    std::vector<std::string> names;
    for (const Plan& plan : naming_the_op(op_, [&] { return linear_plans(group(), stream_); })) {
      names.push_back(plan_name(plan));
    }
    return names;
  }

  [[nodiscard]] LinearExplanation explain() const {
    const auto prepared = prepare();
    return {plan_name(prepared->choice.plan), prepared->choice.reason,
            prepared->launcher->workspace_bytes()};
  }

  void run() const {
    if (shared_.m == 0 || layers_.empty() || layers_.front().n == 0) return;
    const auto prepared = prepare();
    const at::DataPtr workspace = allocate_workspace(prepared->launcher->workspace_bytes());
    naming_the_op(op_,
                  [&] { prepared->launcher->launch_group(pointers_, workspace.get(), stream_); });
  }

 private:
  [[nodiscard]] LinearGroup group() const {
    if (is_gated_) return LinearGroup::gated(layers_[0], layers_[1].weight);
    if (is_summed_) return LinearGroup::summed(layers_);
    return layers_.size() == 1 ? layers_.front() : LinearGroup::siblings(layers_);
  }

  // Returns the tensor's address and sets `layout`, after a copy if the library cannot read it.
  const void* lower(const Tensor& tensor, Transposed transposed, MatrixLayout& layout) {
    // Lazy negations and zeros are resolved before they get here, except in a Tensor?[] argument.
    const bool is_lazy = tensor.is_neg() || tensor._is_zerotensor();
    if (const auto as_it_is = matrix_layout(tensor, transposed); as_it_is && !is_lazy) {
      layout = *as_it_is;
      return tensor.const_data_ptr();
    }
    const Tensor& copy = copies_.emplace_back(tensor.clone(at::MemoryFormat::Contiguous));
    layout = matrix_layout(copy, transposed).value();
    return copy.const_data_ptr();
  }

  const void* lower_packed(const Tensor& bytes, const packed::Layout& layout,
                           LinearProblem& layer) {
    const Tensor& readable = is_aligned_and_contiguous(bytes)
                                 ? bytes
                                 : copies_.emplace_back(bytes.clone(at::MemoryFormat::Contiguous));
    layer.n = layout.n;
    layer.weight_format = layout.format;
    layer.weight = MatrixLayout::of(readable.const_data_ptr(), 0, layer.dtype);
    layer.weight.stride = readable.numel();
    return readable.const_data_ptr();
  }

  const char* op_;
  bool is_gated_ = false;
  bool is_summed_ = false;
  c10::cuda::CUDAGuard device_;
  cudaStream_t stream_;
  std::optional<std::string_view> plan_name_;
  LinearProblem shared_;
  const void* x_;
  c10::SmallVector<LinearProblem, kMaxLayers> layers_;
  c10::SmallVector<LinearPointers, kMaxLayers> pointers_;
  std::vector<Tensor> copies_;
};

// Runs one layer in a launch of its own, and returns `out`. Errors name `op`.
template <OneLayer Call>
Tensor filled(const Call& call, Tensor out, const char* op = Call::kName) {
  Launch launch(call, op);
  launch.add(call, &out);
  launch.run();
  return out;
}

template <OneLayer Call>
Tensor empty_cuda_result(const Call& call) {
  return at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(call.result_shape()), call.result_dtype(),
                                call.x.device(), std::nullopt);
}

bool can_write_directly(const OneLayer auto& call, const Tensor& out) {
  if (!matrix_layout(out, Transposed::kRefused) || may_overlap(out, call.x) ||
      may_overlap(out, call.weight) || (call.has_bias() && may_overlap(out, *call.bias))) {
    return false;
  }
  // Every plan reads an element of the residual before it writes that element.
  return !call.has_residual() || !overlaps_partly(*call.residual, out);
}

}  // namespace torch_ops::ops::linear
