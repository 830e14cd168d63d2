#include "torch_ops/core/gemm/linear_group.h"

#include <algorithm>

#include "torch_ops/core/error.h"

namespace torch_ops {

LinearGroup LinearGroup::siblings(std::span<const LinearProblem> layers) {
  require(!layers.empty() && layers.size() <= kMaxLayers, "expected 1 to ", kMaxLayers,
          " sibling layers, got ", layers.size());
  LinearGroup group(layers.front());
  LinearProblem expected = layers.front();
  expected.activation = Activation::kNone;
  expected.residual = {};
  expected.keeps_slope = false;
  expected.out_dtype = expected.dtype;
  for (const LinearProblem& layer : layers) {
    expected.n = layer.n;
    expected.weight = layer.weight;
    expected.bias = layer.bias;
    expected.out = layer.out;
    require(layer == expected, "sibling layers may differ only in n, weight, bias and out, and ",
            "take no activation, residual or wider output");
  }
  std::ranges::copy(layers, group.layers_.begin());
  group.size_ = layers.size();
  return group;
}

LinearGroup LinearGroup::gated(const LinearProblem& gate, const MatrixLayout& up_weight) {
  require(!gate.has_bias() && !gate.has_residual() && gate.out_dtype == gate.dtype,
          "a gated layer takes no bias, residual or wider output");
  LinearGroup group(gate);
  LinearProblem& up = group.layers_[1] = gate;
  up.weight = up_weight;
  up.activation = Activation::kNone;
  group.size_ = 2;
  group.kind_ = Kind::kGated;
  return group;
}

LinearGroup LinearGroup::summed(std::span<const LinearProblem> terms) {
  require(!terms.empty() && terms.size() <= kMaxLayers, "expected 1 to ", kMaxLayers,
          " summed layers, got ", terms.size());
  LinearGroup group(terms.front());
  const LinearProblem& first = terms.front();
  LinearProblem expected = LinearProblem::contiguous(first.m, first.n, first.k, first.dtype);
  expected.allow_tf32 = first.allow_tf32;
  expected.out = first.out;
  for (const LinearProblem& term : terms) {
    expected.k = term.k;
    expected.x = term.x;
    expected.weight = term.weight;
    require(term == expected,
            "summed layers may differ only in k, x and weight, and must be plain, dense products");
  }
  std::ranges::copy(terms, group.layers_.begin());
  group.size_ = terms.size();
  group.kind_ = Kind::kSummed;
  return group;
}

LinearGroup LinearGroup::grouped(const LinearProblem& layer, const WeightStack& stack) {
  const bool is_gated = stack.gate_rows != GateRows::kNone;
  require(stack.groups > 0, "expected a stack of at least 1 matrix, got ", stack.groups);
  require(!layer.has_residual() && layer.out_dtype == layer.dtype && !layer.keeps_slope &&
              !layer.quantize_x && (is_gated || layer.activation == Activation::kNone),
          "a grouped product takes only a bias and a gate");
  LinearGroup group(layer);
  group.stack_ = stack;
  if (!layer.has_bias()) group.stack_.bias_stride = 0;
  if (is_gated) group.kind_ = Kind::kGated;
  return group;
}

bool LinearGroup::has_transposed_weight() const {
  return std::ranges::any_of(layers(), [](const auto& layer) { return layer.weight.transposed; });
}

std::int64_t LinearGroup::row_tiles(int tile_rows) const {
  std::int64_t tiles = 0;
  for (const LinearProblem& layer : outputs()) tiles += ceil_div(layer.n, tile_rows);
  return tiles;
}

std::int64_t LinearGroup::largest_n() const {
  return std::ranges::max_element(layers(), {}, &LinearProblem::n)->n;
}

}  // namespace torch_ops
