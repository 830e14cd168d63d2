#include "ops/gemm/packed/slices.h"

#include <ATen/OpMathType.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <span>

#include "ops/gemm/linear/activation.h"
#include "ops/gemm/packed/scaled_rows.h"
#include "ops/gemm/packed/unpack.h"
#include "torch_ops/core/error.h"

namespace torch_ops::ops::linear {
namespace {

using packed::Range;

// One layer, or the gate and up layers whose results are multiplied.
using Factors = std::span<const PackedCall>;

// The out= form arrives with autocast still on.
struct PlainDispatch {
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  at::AutoDispatchBelowADInplaceOrView no_autograd;
};

at::ScalarType dtype_that_holds(at::IntArrayRef format, at::ScalarType dtype) {
  // A lossless weight has bfloat16's range, and no factors.
  const bool outgrows_float16 = dtype == at::kHalf && layout_of(format).is_lossless();
  return outgrows_float16 || is_too_wide(format, dtype) ? at::kFloat : dtype;
}

bool quantizes_blocks(const PackedCall& call) {
  return call.quantize_x && call.layout().format.has_groups();
}

std::int64_t bytes_of(at::ScalarType dtype) { return std::int64_t(c10::elementSize(dtype)); }

std::int64_t unpacked_bytes(std::int64_t length, at::ScalarType dtype) {
  return round_up(length, packed::kChunkColumns) * bytes_of(dtype);
}

// The steps of multiply_factors' three nested loops, each of which holds a temporary tensor, and
// the bytes of those three together.
struct Slicing {
  std::int64_t batch_tokens;  // Of x, in the slices' dtype. All of them, if x needs no conversion.
  std::int64_t slice_rows;    // Of each weight.
  std::int64_t panel_tokens;  // Of each weight's sums.
  std::int64_t bytes;

  Slicing(Factors layers, at::ScalarType dtype) {
    constexpr std::int64_t kBatchBytes = 8'000'000;
    constexpr std::int64_t kPanelBytes = 6'000'000;
    const PackedCall& first = layers.front();
    const packed::Layout layout = first.layout();
    const bool converts_x = first.quantize_x || first.x.scalar_type() != dtype;
    const std::int64_t token_bytes = converts_x ? layout.k * bytes_of(dtype) : 0;
    const std::int64_t row_bytes = std::ssize(layers) * unpacked_bytes(layout.k, dtype);
    const std::int64_t sum_bytes = std::ssize(layers) * bytes_of(at::toOpMathType(dtype));

    batch_tokens = piece_within(kBatchBytes, token_bytes, as_matrix(first.x).size(0));
    bytes = batch_tokens * token_bytes;
    // A slice's height decides its order of summation, so it must not follow from M.
    const std::int64_t most_batch_bytes = converts_x ? std::max(kBatchBytes, token_bytes) : 0;
    slice_rows = piece_within(kTemporaryBytes - kPanelBytes - most_batch_bytes, row_bytes,
                              std::min(layout.n, kPanelBytes / sum_bytes));
    panel_tokens = piece_within(kPanelBytes, slice_rows * sum_bytes, batch_tokens);
    bytes += slice_rows * (row_bytes + panel_tokens * sum_bytes);
  }
};

Tensor wide_product(const Tensor& x, const Tensor& weight, bool batch_invariant) {
  const at::ScalarType wide = at::toOpMathType(x.scalar_type());
  return dispatch(LinearCall::product(x, weight, wide, batch_invariant));
}

// Some rows of a layer's weight, unpacked.
class Slice {
 public:
  Slice(const PackedCall& layer, const Unpacker& unpacker, Range rows)
      : layer_(layer), values_(unpacker.values(rows, {0, layer.layout().k})) {
    if (unpacker.row_factors().defined()) factors_ = part_of(unpacker.row_factors(), 0, rows);
    if (layer.has_bias()) bias_ = part_of(*layer.bias, 0, rows);
  }

  // activation(x @ slice.T + bias) for these tokens, unrounded.
  [[nodiscard]] Tensor result(const ScaledRows& x, Range tokens) const {
    Tensor sums = wide_product(part_of(x.values, 0, tokens), values_, layer_.batch_invariant);
    if (factors_.defined()) sums.mul_(factors_);
    if (x.scales.defined()) sums.mul_(part_of(x.scales, 0, tokens));
    if (bias_.defined()) sums.add_(bias_);
    activate_in_place(layer_.parsed_activation(), sums);
    return sums;
  }

 private:
  const PackedCall& layer_;
  Tensor values_;
  Tensor factors_;
  Tensor bias_;
};

void multiply_factors(Factors layers, at::ScalarType dtype, const Tensor& out) {
  if (out.numel() == 0) return;
  const PlainDispatch plain;
  const PackedCall& first = layers.front();
  const Slicing slicing(layers, dtype);
  const Tensor x = as_matrix(first.x);
  const Tensor residual = first.has_residual() ? as_matrix(*first.residual) : Tensor();
  const Tensor results = out.view({x.size(0), out.size(-1)});
  c10::SmallVector<Unpacker, 2> unpackers;
  for (const PackedCall& layer : layers) {
    unpackers.emplace_back(layer.weight, layer.format, dtype, /*is_relative=*/bytes_of(dtype) == 2);
  }

  for_each_piece(x.size(0), slicing.batch_tokens, [&](Range batch) {
    const auto tokens_for = [&](const PackedCall& layer) {
      const Tensor part = part_of(x, 0, batch);
      return layer.quantize_x ? quantized_rows(part, layer.layout().format, dtype)
                              : ScaledRows{part.to(dtype)};
    };
    const ScaledRows tokens = tokens_for(first);
    const bool are_alike = quantizes_blocks(first) == quantizes_blocks(layers.back());
    const ScaledRows up_tokens = are_alike ? tokens : tokens_for(layers.back());
    for_each_piece(results.size(1), slicing.slice_rows, [&](Range rows) {
      c10::SmallVector<Slice, 2> slices;
      for (std::size_t i = 0; i < layers.size(); ++i)
        slices.emplace_back(layers[i], unpackers[i], rows);
      for_each_piece(batch.size(), slicing.panel_tokens, [&](Range panel) {
        const auto panel_of = [&](const Tensor& whole) {
          return part_of(whole.narrow(0, batch.begin + panel.begin, panel.size()), 1, rows);
        };
        const Tensor result = slices.front().result(tokens, panel);
        if (slices.size() == 2) result.mul_(slices.back().result(up_tokens, panel));
        if (residual.defined()) result.add_(panel_of(residual));
        panel_of(results).copy_(result);
      });
    });
  });
}

LinearExplanation explain_factors(Factors layers, at::ScalarType dtype, std::string_view why) {
  return {
      std::string(kUnpackPlan),
      concat(why, ", so the weight is unpacked a slice at a time, which is no faster than 16 bits"),
      static_cast<std::size_t>(Slicing(layers, dtype).bytes)};
}

}  // namespace

std::int64_t piece_within(std::int64_t bytes, std::int64_t bytes_each, std::int64_t extent) {
  if (extent * bytes_each <= bytes) return std::max<std::int64_t>(extent, 1);
  const std::int64_t most = bytes_each > 0 ? bytes / bytes_each : extent;
  for (const int tile : {128, 8}) {
    if (most >= tile) return most / tile * tile;
  }
  return std::max<std::int64_t>(most, 1);
}

at::ScalarType slice_dtype(const PackedCall& call) {
  const at::ScalarType dtype = call.x.scalar_type();
  return dtype_that_holds(call.format, quantizes_blocks(call) ? at::toOpMathType(dtype) : dtype);
}

at::ScalarType slice_dtype(const PackedGatedCall& call) {
  return c10::promoteTypes(slice_dtype(call.gate()), slice_dtype(call.up()));
}

void multiply_in_slices(const PackedCall& call, const Tensor& out) {
  multiply_factors({&call, 1}, slice_dtype(call), out);
}

void multiply_in_slices(const PackedGatedCall& call, const Tensor& out) {
  multiply_factors(std::array{call.gate(), call.up()}, slice_dtype(call), out);
}

LinearExplanation explain_slices(const PackedCall& call, std::string_view why) {
  return explain_factors({&call, 1}, slice_dtype(call), why);
}

LinearExplanation explain_slices(const PackedGatedCall& call, std::string_view why) {
  return explain_factors(std::array{call.gate(), call.up()}, slice_dtype(call), why);
}

// This product sums over the weight's rows, so a slice is some of its columns, and no sum is split.
// The rows' factors differ within a sum, and so cannot be applied after it. bfloat16 has the range
// to leave them in the weight. For float16 the gradient is multiplied by them instead.
Tensor transposed_product(const TransposedCall& call) {
  call.check();
  Tensor out = call.empty_result();
  if (out.numel() == 0 || call.grad.numel() == 0) return out.zero_();
  const PlainDispatch plain;
  const packed::Layout layout = layout_of(call.format);
  const at::ScalarType dtype = dtype_that_holds(call.format, out.scalar_type());
  const Unpacker unpacker(call.weight, call.format, dtype, /*is_relative=*/dtype == at::kHalf);
  const ScaledRows grad = dtype == at::kHalf
                              ? float16_rows(as_matrix(call.grad).mul(unpacker.row_factors()))
                              : ScaledRows{as_matrix(call.grad).to(dtype)};
  const bool writes_directly = dtype == out.scalar_type() && !grad.scales.defined();
  const std::int64_t slice_columns = round_up(
      piece_within(kTemporaryBytes, layout.n * bytes_of(dtype), layout.k), packed::kChunkColumns);

  for_each_piece(layout.k, slice_columns, [&](Range columns) {
    const Tensor weight = unpacker.values({0, layout.n}, columns).t();
    const Tensor result = part_of(as_matrix(out), 1, columns);
    if (writes_directly) {
      dispatch(LinearCall::product(grad.values, weight), result);
    } else {
      const Tensor sums = wide_product(grad.values, weight, /*batch_invariant=*/false);
      result.copy_(grad.scales.defined() ? sums.mul_(grad.scales) : sums);
    }
  });
  return out;
}

}  // namespace torch_ops::ops::linear
