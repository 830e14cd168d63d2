// The grouped operators on the CPU, a group at a time.
#include <ATen/OpMathType.h>
#include <torch/library.h>

#include "ops/gemm/grouped/parts.h"
#include "ops/gemm/packed/slices.h"

namespace torch_ops::ops::grouped {
namespace {

// Calls visit(group, its rows) for the groups that have any.
void for_each_group(const Tensor& offsets, std::int64_t rows, auto visit) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor sound = sound_offsets(offsets, rows);
  const auto ends = sound.accessor<std::int64_t, 1>();
  for (std::int64_t group = 0; group < ends.size(0); ++group) {
    const packed::Range own{group > 0 ? ends[group - 1] : 0, ends[group]};
    if (own.size() > 0) visit(group, own);
  }
}

Tensor grouped_cpu(const GroupedCall& call) {
  call.check();
  Tensor out = call.empty_result().zero_();
  for_each_group(call.offsets, out.size(0), [&](std::int64_t group, packed::Range rows) {
    const Tensor x = linear::part_of(call.x, 0, rows);
    const Tensor weight = call.weights[group];
    const auto bias = is_given(call.bias) ? std::optional((*call.bias)[group]) : std::nullopt;
    linear::part_of(out, 0, rows)
        .copy_(call.stack().is_packed()
                   ? dispatch(linear::PackedCall{
                         x, weight, call.format, bias, {}, {}, {}, call.batch_invariant, {}, false})
                   : dispatch(linear::LinearCall{
                         x, weight, bias, {}, {}, {}, call.batch_invariant, {}}));
  });
  return out;
}

Tensor experts_cpu(const ExpertsCall& call) {
  call.check();
  return experts_by_parts(call, /*is_differentiable=*/false);
}

Tensor outer_cpu(const OuterCall& call) {
  call.check();
  Tensor out = call.empty_result().zero_();
  const at::ScalarType wide = at::toOpMathType(out.scalar_type());
  for_each_group(call.offsets, call.left.size(0), [&](std::int64_t group, packed::Range rows) {
    const auto own = [&](const Tensor& matrix) {
      return linear::part_of(matrix, 0, rows).to(wide);
    };
    out[group].copy_(own(call.left).t().mm(own(call.right)));
  });
  return out;
}

std::tuple<Tensor, Tensor> top_experts_cpu(const TopExpertsCall& call) {
  call.check();
  return top_experts_by_sorting(call);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  implement<GroupedCall, grouped_cpu>(library);
  implement<ExpertsCall, experts_cpu>(library);
  implement<TransposedCall, transposed_product>(library);
  implement<OuterCall, outer_cpu>(library);
  implement<TopExpertsCall, top_experts_cpu>(library);
}

}  // namespace torch_ops::ops::grouped
