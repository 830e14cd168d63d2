// The attention operators on CUDA.
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/SmallVector.h>

#include "ops/attention/by_pytorch.h"
#include "ops/binding/launching_cuda.h"
#include "ops/binding/tensor_layout.h"
#include "torch_ops/attention.h"

namespace torch_ops::ops::attention {
namespace {

// A dimension of one element may have any stride, which must not count as misalignment.
std::int64_t used_stride(const Tensor& tensor, std::int64_t dim) {
  return tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
}

bool has_contiguous_last_dim(const Tensor& tensor) { return used_stride(tensor, -1) == 1; }

// A call in the kernel's terms. It owns the copies of small operands whose layout does not fit.
class Launch {
 public:
  Launch(const char* op, const AttentionCall& call)
      : op_(op),
        out_(at::detail::empty_cuda(call.q.sizes(), call.q.scalar_type(), call.q.device(),
                                    std::nullopt)),
        has_contiguous_heads_(has_contiguous_last_dim(call.key_cache) &&
                              has_contiguous_last_dim(call.value_cache)) {
    const bool widens_sinks = is_given(call.sinks) && call.sinks->dtype() != call.q.dtype();
    attention_ = {.dtype = to_dtype(call.q.scalar_type()),
                  .batch = call.q.size(0),
                  .q_heads = call.q.size(1),
                  .kv_heads = call.key_cache.size(1),
                  .head_size = call.q.size(2),
                  .capacity = call.capacity(),
                  .q = heads(call.q),
                  .keys = cache(call.key_cache),
                  .values = cache(call.value_cache),
                  .lengths = vector(call.lengths),
                  .lengths_are_int64 = call.lengths.scalar_type() == at::kLong,
                  .scale = static_cast<float>(call.scale_or_default()),
                  .window = call.reach(),
                  .sinks = vector(widens_sinks ? call.sinks->to(at::kFloat) : call.sinks),
                  .sinks_are_float32 = widens_sinks,
                  .batch_invariant = call.batch_invariant,
                  .new_token = {},
                  .out = out_.mutable_data_ptr()};
  }

  explicit Launch(const AppendCall& call) : Launch(AppendCall::kName, call.attention(call.q)) {
    attention_.new_token = {
        .key = heads(call.key),
        .value = heads(call.value),
        .rotation = static_cast<const float*>(keep(aligned_and_contiguous(call.rotation))),
        .rotated_pairs = static_cast<int>(call.rotation.size(1)),
        .q_weight = vector(call.q_weight),
        .key_weight = vector(call.key_weight),
        .weight_offset = static_cast<float>(call.weight_offset),
        .eps = static_cast<float>(call.eps)};
  }

  // Runs the kernel, or returns nullopt if PyTorch's operators have to take the call.
  [[nodiscard]] std::optional<Tensor> attempt() const {
    if (out_.numel() == 0 || attention_.capacity == 0) return std::nullopt;
    return naming_the_op(op_, [&]() -> std::optional<Tensor> {
      const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
      const char* obstacle = decode_attention_obstacle(attention_);
      if (obstacle == nullptr && !has_contiguous_heads_) {
        obstacle = "it needs caches whose last dimension is contiguous";
      }
      if (obstacle != nullptr) {
        TORCH_CHECK(
            !attention_.batch_invariant, op_,
            ": batch_invariant=True needs our kernel, which cannot take this call: ", obstacle);
        return std::nullopt;
      }
      const at::DataPtr workspace =
          allocate_workspace(decode_attention_workspace_bytes(attention_, stream));
      launch_decode_attention(attention_, workspace.get(), stream);
      return out_;
    });
  }

 private:
  const void* keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)).const_data_ptr(); }

  const void* vector(const std::optional<Tensor>& tensor) {
    return is_given(tensor) ? keep(tensor->contiguous()) : nullptr;
  }

  Heads heads(const Tensor& tensor) {
    const Tensor readable = has_contiguous_last_dim(tensor) ? tensor : tensor.contiguous();
    return {keep(readable), used_stride(readable, 0), used_stride(readable, 1)};
  }

  static KvCache cache(const Tensor& tensor) {
    return {tensor.data_ptr(), used_stride(tensor, 0), used_stride(tensor, 1),
            used_stride(tensor, 2)};
  }

  const char* op_;
  Tensor out_;
  bool has_contiguous_heads_;
  c10::SmallVector<Tensor, 8> kept_;
  DecodeAttention attention_;
};

Tensor attention_cuda(const AttentionCall& call) {
  call.check();
  const c10::cuda::CUDAGuard device(call.q.device());
  if (const auto result = Launch(AttentionCall::kName, call).attempt()) return *result;
  return attend_by_pytorch(call);
}

Tensor append_cuda(const AppendCall& call) {
  call.check();
  const c10::cuda::CUDAGuard device(call.q.device());
  if (const auto result = Launch(call).attempt()) return *result;
  return attend_by_pytorch(call.attention(append_by_pytorch(call)));
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) {
  implement<AttentionCall, attention_cuda>(library);
  implement<AppendCall, append_cuda>(library);
}

}  // namespace torch_ops::ops::attention
