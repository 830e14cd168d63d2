// The grouped operators on CUDA.
#include "ops/gemm/grouped/cuda.h"

#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/_grouped_mm.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "ops/gemm/grouped/parts.h"
#include "ops/gemm/grouped/product_cuda.h"

namespace torch_ops::ops::grouped {
namespace {

Product product_of(const GroupedCall& call) {
  return {
      {GroupedCall::kName, call.x.size(0), call.x.scalar_type(), call.batch_invariant, call.plan},
      call.stack(),
      call.bias};
}

Tensor grouped_cuda(const GroupedCall& call) {
  call.check();
  const c10::cuda::CUDAGuard device(call.x.device());
  Tensor out = call.empty_result();
  if (out.numel() == 0 || call.weights.size(0) == 0) return out.zero_();
  Product product = product_of(call);
  const Tensor x = with_aligned_rows(call.x);
  const Tensor offsets = call.offsets.contiguous();
  product.read(x);
  product.run(x.const_data_ptr(), out.mutable_data_ptr(),
              {.offsets = index_vector(offsets), .zeroes_unclaimed_rows = true});
  return out;
}

// The whole layer as a chain of kernels, each of which starts while the one before it ends:
//
//   (sort) -> gate_up's product, gathering x and gating -> down's product -> weighted sum
class FusedExperts {
 public:
  explicit FusedExperts(const ExpertsCall& call)
      : call_(call),
        pairs_(call.indices.numel()),
        gate_up_(options(call.gate_up_plan()), call.gate_up_stack(), call.gate_up_bias),
        down_(options(call.down_plan()), call.down_stack(), call.down_bias) {
    gate_up_.add_gate(call);
  }

  // Why the layer has to go by parts, or null.
  [[nodiscard]] const char* obstacle() const {
    const char* why = gate_up_.why_portable();
    return why != nullptr ? why : down_.why_portable();
  }

  [[nodiscard]] PlanNames plan_names() const {
    return {first_product().plan_names(), down_.plan_names()};
  }

  [[nodiscard]] linear::LinearExplanation explain() const {
    const linear::LinearExplanation first = first_product().explain();
    const std::string second = down_.explain().plan;
    const bool is_all_portable = first.plan == kPortablePlan && second == kPortablePlan;
    const std::string plan = is_all_portable ? second : first.plan + "," + second;
    if (const char* why = obstacle()) return {plan, why};
    return {plan, first.reason, workspace().bytes};
  }

  Tensor run() {
    // Every copy is made first, since the later kernels count on what precedes them.
    const at::ScalarType dtype = call_.x.scalar_type();
    const Tensor x = with_aligned_rows(call_.x);
    const Tensor indices = call_.indices.contiguous();
    const bool is_float32 = call_.routing_weights.scalar_type() != dtype;
    const Tensor weights = call_.routing_weights.to(is_float32 ? at::kFloat : dtype).contiguous();
    const Tensor residual =
        is_given(call_.residual) ? aligned_and_contiguous(*call_.residual) : Tensor();
    Tensor out = at::detail::empty_cuda(x.sizes(), dtype, x.device(), std::nullopt);
    const Workspace at = workspace();
    const at::DataPtr memory = allocate_workspace(at.bytes);
    char* const start = static_cast<char*>(memory.get());
    const auto integers = [&](std::size_t offset) {
      return reinterpret_cast<std::int32_t*>(start + offset);
    };
    const auto pairs_per_token = static_cast<int>(indices.size(1));
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();

    Routing gathering{.pair_groups = index_vector(indices),
                      .pairs_per_token = pairs_per_token,
                      .pair_rows = integers(at.pair_rows)};
    if (pairs_ > kMostUnsortedPairs) {
      launch_pair_sort({static_cast<int>(pairs_), pairs_per_token,
                        static_cast<int>(call_.down.size(0)), index_vector(indices),
                        integers(at.offsets), integers(at.row_tokens), integers(at.pair_rows)},
                       stream);
      gathering = {.offsets = {integers(at.offsets)}, .row_tokens = integers(at.row_tokens)};
    }
    gate_up_.read(x);
    gate_up_.run(x.const_data_ptr(), start + at.hidden, gathering);
    down_.run(
        start + at.hidden, start + at.results,
        {.offsets = gathering.offsets, .pair_groups = gathering.pair_groups, .is_settled = true});
    launch_weighted_sum({.tokens = x.size(0),
                         .pairs_per_token = pairs_per_token,
                         .columns = x.size(1),
                         .dtype = to_dtype(dtype),
                         .rows = start + at.results,
                         .pair_rows = integers(at.pair_rows),
                         .has_float32_weights = is_float32,
                         .weights = weights.const_data_ptr(),
                         .residual = residual.defined() ? residual.const_data_ptr() : nullptr,
                         .out = out.mutable_data_ptr()},
                        stream);
    return out;
  }

 private:
  // Where each array starts.
  struct Workspace {
    std::size_t hidden, results, pair_rows, row_tokens, offsets, bytes;
  };

  [[nodiscard]] Workspace workspace() const {
    std::size_t end = 0;
    const auto take = [&](std::int64_t bytes) {
      return std::exchange(end, end + round_up(bytes, MatrixLayout::kMaxAlignmentBytes));
    };
    return {take(2 * pairs_ * call_.down_stack().columns().expect_int()),
            take(2 * pairs_ * call_.x.size(1)),
            take(4 * pairs_),
            take(4 * pairs_),
            take(4 * call_.down.size(0)),
            end};
  }

  // It has no gate if the layer goes by parts.
  [[nodiscard]] Product first_product() const {
    if (obstacle() == nullptr) return gate_up_;
    return {options(call_.gate_up_plan()), call_.gate_up_stack(), call_.gate_up_bias};
  }

  [[nodiscard]] Product::Options options(std::optional<std::string_view> plan) const {
    return {ExpertsCall::kName, pairs_, call_.x.scalar_type(), call_.batch_invariant, plan};
  }

  const ExpertsCall& call_;
  std::int64_t pairs_;
  Product gate_up_;
  Product down_;
};

Tensor experts_cuda(const ExpertsCall& call) {
  call.check();
  const c10::cuda::CUDAGuard device(call.x.device());
  FusedExperts fused(call);
  if (fused.obstacle() == nullptr)
    return naming_the_op(ExpertsCall::kName, [&] { return fused.run(); });
  if (call.plan && call.indices.numel() > 0)
    std::ignore = fused.explain();  // Raises if it cannot run.
  return experts_by_parts(call, /*is_differentiable=*/false);
}

Tensor outer_cuda(const OuterCall& call) {
  call.check();
  const c10::cuda::CUDAGuard device(call.left.device());
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  const Tensor left = aligned_and_contiguous(call.left);
  const Tensor right = aligned_and_contiguous(call.right);
  const std::int64_t groups = call.offsets.size(0);
  // Elsewhere PyTorch's grouped product reads the offsets on the host. It also refuses the strides
  // that a contiguous tensor of one row may have.
  const bool suits_pytorch =
      left.scalar_type() == at::kBFloat16 && describe_device(stream).compute_capability == 90 &&
      left.size(0) > 1 && std::min({groups, left.numel(), right.numel()}) > 0 && groups < 1024 &&
      left.size(1) % 8 == 0 && right.size(1) % 8 == 0 &&
      std::max({left.numel(), right.numel(), groups * left.size(1) * right.size(1)}) <=
          std::numeric_limits<int>::max();
  if (suits_pytorch) {
    return at::_grouped_mm(left.t(), right, sound_offsets(call.offsets, left.size(0)).to(at::kInt));
  }
  Tensor out = call.empty_result();
  const Tensor offsets = call.offsets.contiguous();
  naming_the_op(OuterCall::kName, [&] {
    launch_grouped_outer_product(
        {left.size(0), left.size(1), right.size(1), static_cast<int>(groups),
         to_dtype(left.scalar_type()), left.const_data_ptr(), right.const_data_ptr(),
         index_vector(offsets), out.mutable_data_ptr()},
        stream);
  });
  return out;
}

std::tuple<Tensor, Tensor> top_experts_cuda(const TopExpertsCall& call) {
  call.check();
  const c10::cuda::CUDAGuard device(call.logits.device());
  if (call.logits.scalar_type() == at::kDouble || call.logits.size(1) > TopExperts::kMostExperts) {
    return top_experts_by_sorting(call);
  }
  const Tensor logits = call.logits.contiguous();
  const auto [weights, indices] = call.empty_result();
  naming_the_op(TopExpertsCall::kName, [&] {
    launch_top_experts(
        {logits.size(0), static_cast<int>(logits.size(1)), static_cast<int>(call.count),
         call.normalize, to_dtype(logits.scalar_type()), logits.const_data_ptr(),
         indices.mutable_data_ptr<std::int64_t>(), call.in_float32, weights.mutable_data_ptr()},
        c10::cuda::getCurrentCUDAStream());
  });
  return {weights, indices};
}

}  // namespace

PlanNames cuda_plan_names(const GroupedCall& call) {
  const c10::cuda::CUDAGuard device(call.x.device());
  return {product_of(call).plan_names()};
}

PlanNames cuda_plan_names(const ExpertsCall& call) {
  const c10::cuda::CUDAGuard device(call.x.device());
  return FusedExperts(call).plan_names();
}

linear::LinearExplanation explain_cuda(const GroupedCall& call) {
  const c10::cuda::CUDAGuard device(call.x.device());
  return product_of(call).explain();
}

linear::LinearExplanation explain_cuda(const ExpertsCall& call) {
  const c10::cuda::CUDAGuard device(call.x.device());
  return FusedExperts(call).explain();
}

TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) {
  implement<GroupedCall, grouped_cuda>(library);
  implement<ExpertsCall, experts_cuda>(library);
  implement<TransposedCall, transposed_product>(library);
  implement<OuterCall, outer_cuda>(library);
  implement<TopExpertsCall, top_experts_cuda>(library);
}

}  // namespace torch_ops::ops::grouped
