#include "ops/gemm/grouped/parts.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "ops/gemm/linear/activation.h"
#include "ops/gemm/packed/slices.h"
#include "ops/gemm/packed/unpack.h"

namespace torch_ops::ops::grouped {

Tensor sound_offsets(const Tensor& offsets, const c10::SymInt& rows) {
  return std::get<0>(offsets.to(at::kLong).clamp(0, rows).cummax(0));
}

SortedPairs::SortedPairs(const Tensor& indices, const c10::SymInt& experts)
    : is_valid((indices >= 0).logical_and(indices < experts)) {
  const Tensor keys = at::where(is_valid, indices.to(at::kLong), experts).flatten();
  Tensor row_experts;
  std::tie(row_experts, row_pairs) = keys.sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  pair_rows = row_pairs.argsort().view_symint(indices.sym_sizes());
  row_tokens = row_pairs.div(indices.sym_size(1).max(1), "floor");
  offsets = at::searchsorted(row_experts, at::arange(experts, keys.options()), /*out_int32=*/false,
                             /*right=*/true);
}

Gate::Options Gate::Options::of(const ExpertsCall& call) {
  return {call.parsed_activation(), call.interleaved,
          call.is_clamped() ? std::optional(call.limit) : std::nullopt};
}

Gate::Gate(const Options& options, const Tensor& sums, bool is_differentiable) : options_(options) {
  const Tensor wide = sums.to(at::toOpMathType(sums.scalar_type()));
  const c10::SymInt half = sums.sym_size(1) / 2;
  const auto part = [&](int index) {
    return options.is_interleaved ? wide.slice(1, index, std::nullopt, 2)
                                  : wide.narrow_symint(1, index * half, half);
  };
  const auto activate = [&](Activation activation, const Tensor& input) {
    if (is_differentiable) return linear::activated(activation, input);
    Tensor copy = input.clone(at::MemoryFormat::Contiguous);
    linear::activate_in_place(activation, copy);
    return copy;
  };
  gate_ = part(0);
  up_ = part(1);
  if (const std::optional<double> limit = options.limit) {
    activated_ = activate(Activation::kSilu, gate_.clamp_max(*limit) * kClampedGateSteepness) /
                 kClampedGateSteepness;
    factor_ = up_.clamp(-*limit, *limit) + 1;
  } else {
    activated_ = activate(options.activation, gate_);
    factor_ = up_;
  }
}

Tensor Gate::sums_gradient(const Tensor& grad) const {
  Tensor gate_grad = grad * factor_;
  Tensor up_grad = grad * activated_;
  if (const std::optional<double> limit = options_.limit) {
    gate_grad = linear::through_activation(Activation::kSilu, gate_grad,
                                           gate_.clamp_max(*limit) * kClampedGateSteepness);
    gate_grad = at::where(gate_ <= *limit, gate_grad, 0);
    up_grad = at::where(up_.abs() <= *limit, up_grad, 0);
  } else {
    gate_grad = linear::through_activation(options_.activation, gate_grad, gate_);
  }
  return at::stack({gate_grad, up_grad}, options_.is_interleaved ? 2 : 1).flatten(1);
}

Tensor experts_by_parts(const ExpertsCall& call, bool is_differentiable) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType dtype = call.x.scalar_type();
  const at::ScalarType wide = at::toOpMathType(dtype);
  const SortedPairs pairs(call.indices, call.gate_up.sym_size(0));
  const Tensor sums = dispatch(GroupedCall{call.x.index_select(0, pairs.row_tokens), call.gate_up,
                                           pairs.offsets, call.gate_up_bias, call.batch_invariant,
                                           call.gate_up_plan(), call.gate_up_format});
  const Tensor hidden = Gate(Gate::Options::of(call), sums, is_differentiable).result().to(dtype);
  const Tensor rows =
      dispatch(GroupedCall{hidden, call.down, pairs.offsets, call.down_bias, call.batch_invariant,
                           call.down_plan(), call.down_format});
  const Tensor weights = at::where(pairs.is_valid, call.routing_weights.to(wide), 0);
  Tensor total = at::zeros_like(call.x, wide, at::MemoryFormat::Contiguous);
  for (std::int64_t i = 0; i < call.indices.sym_size(1); ++i) {
    total = total + rows.index_select(0, pairs.pair_rows.select(1, i)) * weights.narrow(1, i, 1);
  }
  return (is_given(call.residual) ? total + *call.residual : total).to(dtype);
}

std::tuple<Tensor, Tensor> top_experts_by_sorting(const TopExpertsCall& call) {
  const Tensor logits = call.logits.to(at::toOpMathType(call.logits.scalar_type()));
  const auto [ranked, indices] = logits.sort(/*stable=*/true, /*dim=*/1, /*descending=*/true);
  const auto top = [&](const Tensor& matrix) { return matrix.narrow(1, 0, call.count); };
  const Tensor weights = call.normalize ? top(ranked).softmax(1) : top(ranked.softmax(1));
  return {weights.to(call.weights_dtype()).contiguous(), top(indices).contiguous()};
}

Tensor transposed_product(const TransposedCall& call) {
  constexpr std::int64_t kSliceBytes = 256 << 20;
  call.check();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const packed::Layout layout = linear::layout_of(call.format);
  const std::int64_t groups = call.weights.size(0);
  // float16 may not hold the weights.
  const Tensor grad = call.grad.scalar_type() == at::kHalf ? call.grad.to(at::kFloat) : call.grad;
  Tensor result = call.empty_result();
  const std::int64_t column_bytes =
      std::max<std::int64_t>(1, groups * layout.n * grad.element_size());
  const std::int64_t width =
      std::max<std::int64_t>(1, kSliceBytes / column_bytes / packed::kTileColumns) *
      packed::kTileColumns;
  linear::for_each_piece(layout.k, width, [&](packed::Range columns) {
    const Tensor slice = at::empty({groups, layout.n, columns.size()}, grad.options());
    for (std::int64_t group = 0; group < groups; ++group) {
      linear::Unpacker(call.weights[group], call.format, grad.scalar_type(), /*is_relative=*/false)
          .write_values({0, layout.n}, columns, slice[group]);
    }
    linear::part_of(result, 1, columns)
        .copy_(dispatch(GroupedCall{grad, slice.mT(), call.offsets, {}, false, {}, {}}));
  });
  return result;
}

}  // namespace torch_ops::ops::grouped
