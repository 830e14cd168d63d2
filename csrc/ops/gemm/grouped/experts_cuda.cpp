// experts on CUDA, and the router's choice of them.
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "ops/gemm/grouped/cuda.h"
#include "ops/gemm/grouped/parts.h"
#include "ops/gemm/grouped/product_cuda.h"

namespace torch_ops::ops::grouped {
namespace {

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

  // Why the layer has to fall back on experts_by_parts, or null.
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
    // Make every copy before the first launch. Each kernel of the chain starts early, and relies on
    // which kernel precedes it in the stream.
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
  // Each array's offset in bytes, and their total size.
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

  // gate_up's product as it would run: experts_by_parts does not fuse the gate into it.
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

PlanNames cuda_plan_names(const ExpertsCall& call) {
  const c10::cuda::CUDAGuard device(call.x.device());
  return FusedExperts(call).plan_names();
}

linear::LinearExplanation explain_cuda(const ExpertsCall& call) {
  const c10::cuda::CUDAGuard device(call.x.device());
  return FusedExperts(call).explain();
}

TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) {
  implement<ExpertsCall, experts_cuda>(library);
  implement<TopExpertsCall, top_experts_cuda>(library);
}

}  // namespace torch_ops::ops::grouped
