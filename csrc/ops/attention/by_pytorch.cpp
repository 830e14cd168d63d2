#include "ops/attention/by_pytorch.h"

#include <ATen/Context.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <limits>

namespace torch_ops::ops::attention {
namespace {

constexpr std::int64_t kChunkElements = std::int64_t{1} << 23;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Always a fresh contiguous copy, so that no sum depends on the source's strides or alignment.
Tensor widened(const Tensor& tensor) {
  return tensor.to(at::toOpMathType(tensor.scalar_type()), /*non_blocking=*/false, /*copy=*/true,
                   at::MemoryFormat::Contiguous);
}

// softmax(scores) @ values, a chunk of tokens at a time. Its tensors are [batch, cache heads,
// group, ...], so the query heads of a group share one product.
class RunningSoftmax {
 public:
  RunningSoftmax(const Tensor& q, const std::optional<Tensor>& sinks)
      : sums_(at::zeros(q.sizes(), q.options())) {
    const at::DimVector shape{q.size(0), q.size(1), q.size(2), 1};
    const Tensor sink = is_given(sinks)
                            ? sinks->to(q.dtype()).reshape({q.size(1), q.size(2), 1}).expand(shape)
                            : at::full(shape, -kInfinity, q.options());
    // A finite maximum keeps infinity minus infinity out of the exponents.
    const double largest = q.scalar_type() == at::kDouble ? std::numeric_limits<double>::max()
                                                          : std::numeric_limits<float>::max();
    maximum_ = sink.clamp(-largest, largest);
    total_ = (sink.clamp_max(largest) - maximum_).exp_();
  }

  void add(const Tensor& scores, const Tensor& values) {
    const Tensor maximum = maximum_.maximum(scores.amax(-1, /*keepdim=*/true));
    const Tensor decay = (maximum_ - maximum).exp_();
    const Tensor weights = (scores - maximum).exp_();
    total_.mul_(decay).add_(weights.sum(-1, /*keepdim=*/true));
    sums_.mul_(decay).add_(weights.matmul(values));
    maximum_ = maximum;
  }

  [[nodiscard]] Tensor result() const { return sums_ / total_.masked_fill(total_ == 0, 1); }

 private:
  Tensor sums_;
  Tensor maximum_;
  Tensor total_;
};

Tensor normalised_and_rotated(const AppendCall& call, const Tensor& heads,
                              const std::optional<Tensor>& weight) {
  const Tensor x = widened(heads);
  if (is_given(weight)) {
    x.mul_(((x * x).mean(-1, /*keepdim=*/true) + call.eps).rsqrt_());
    x.mul_(widened(*weight) + call.weight_offset);
  }
  const std::int64_t pairs = call.rotation.size(1);
  const Tensor cos = call.rotation.select(2, 0).unsqueeze(1);
  const Tensor sin = call.rotation.select(2, 1).unsqueeze(1);
  const Tensor first = x.narrow(2, 0, pairs);
  const Tensor second = x.narrow(2, pairs, pairs);
  return at::cat({first * cos - second * sin, second * cos + first * sin, x.slice(2, 2 * pairs)}, 2)
      .to(heads.dtype());
}

// Writes each sequence's token at position length - 1. A sequence of length 0 rewrites position 0
// with what it holds, which avoids reading the lengths on the host.
void write_last_token(const Tensor& cache, const Tensor& token, const Tensor& lengths) {
  const c10::List<std::optional<Tensor>> places{at::arange(cache.size(0), lengths.options()),
                                                (lengths - 1).clamp_min_(0)};
  const Tensor has_tokens = (lengths > 0).reshape({-1, 1, 1});
  cache.transpose(1, 2).index_put_(places, at::where(has_tokens, token, cache.select(2, 0)));
}

}  // namespace

Tensor attend_by_pytorch(const AttentionCall& call) {
  if (call.q.numel() == 0) return call.empty_result();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::NoTF32Guard no_tf32;
  const Tensor q = widened(call.q).unflatten(1, {call.key_cache.size(1), -1});
  const Tensor ends = call.clamped_lengths().reshape({-1, 1, 1, 1});
  const Tensor begins = ends - call.reach();
  const std::int64_t token_elements = q.size(0) * q.size(1) * std::max(q.size(2), q.size(3));
  const std::int64_t chunk_tokens = std::max<std::int64_t>(kChunkElements / token_elements, 1);

  RunningSoftmax softmax(q, call.sinks);
  for (std::int64_t first = 0; first < call.capacity(); first += chunk_tokens) {
    const std::int64_t end = std::min(first + chunk_tokens, call.capacity());
    const Tensor places = at::arange(first, end, ends.options());
    const Tensor is_unseen = (places < begins).logical_or_(places >= ends);
    const Tensor scores = q.matmul(widened(call.key_cache.slice(2, first, end)).mT());
    scores.mul_(call.scale_or_default()).masked_fill_(is_unseen, -kInfinity);
    // Unseen values may be NaN, and 0 * NaN is NaN, so they are masked as well.
    const Tensor values = widened(call.value_cache.slice(2, first, end));
    softmax.add(scores, values.masked_fill_(is_unseen.mT(), 0));
  }
  return call.empty_result().copy_(softmax.result().flatten(1, 2));
}

Tensor append_by_pytorch(const AppendCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (call.key_cache.numel() > 0) {
    const Tensor lengths = call.attention(call.q).clamped_lengths();
    write_last_token(call.key_cache, normalised_and_rotated(call, call.key, call.key_weight),
                     lengths);
    write_last_token(call.value_cache, call.value, lengths);
  }
  return normalised_and_rotated(call, call.q, call.q_weight);
}

}  // namespace torch_ops::ops::attention
