#include "ops/gemm/packed/call.h"

#include <ATen/ops/empty.h>

#include <array>

#include "ops/binding/storage_check.h"

namespace torch_ops::ops::linear {
namespace {

class PackedChecks : public LinearChecks {
 public:
  PackedChecks(const char* op, const Tensor& x, at::IntArrayRef formats, std::size_t weights)
      : LinearChecks(op, x) {
    check_format_count(op, formats, weights);
  }

  void packed_weight(ArgumentName name, const PackedCall& layer) const {
    on_lead_device(name, layer.weight);
    check_packed_weight(op(), name, layer.weight, layer.format);
    const packed::Layout layout = layer.layout();
    columns(name, c10::fromIntArrayRefKnownNonNegative(std::array{layout.n, layout.k}));
    TORCH_CHECK(!layer.quantize_x || layout.format.encoding == WeightEncoding::kFloat8, op(),
                ": quantize_x=True needs FP8 weights, but ", name_of(name), " has another format");
  }

  void packed_plan(std::optional<std::string_view> name) const {
    if (name != kUnpackPlan) plan(name);
  }
};

at::SymDimVector with_columns(const Tensor& matrix, std::int64_t columns) {
  at::SymDimVector shape(matrix.sym_sizes());
  shape.back() = columns;
  return shape;
}

}  // namespace

at::SymDimVector PackedCall::result_shape() const { return with_columns(x, layout().n); }

void PackedCall::check(const Tensor* out) const {
  const PackedChecks checks(kName, x, format, 1);
  checks.packed_weight("weight", *this);
  checks.epilogue(*this, layout().n, out);
  checks.packed_plan(plan);
}

void PackedGatedCall::check() const {
  const PackedChecks checks(kName, x, formats, 2);
  checks.packed_weight("gate_weight", gate());
  checks.packed_weight("up_weight", up());
  TORCH_CHECK(up().layout().n == gate().layout().n, kName, ": expected up_weight to have ",
              "gate_weight's ", gate().layout().n, " rows, got ", up().layout().n);
  checks.activation(activation);
  checks.packed_plan(plan);
}

void PackedMultiCall::check() const {
  const PackedChecks checks(kName, x, formats, weights.size());
  checks.bias_count(biases.size(), weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const PackedCall call = layer(i);
    checks.packed_weight({"weights", i}, call);
    if (call.has_bias()) checks.bias({"biases", i}, *call.bias, call.layout().n);
  }
  checks.packed_plan(plan);
}

Tensor TransposedCall::empty_result() const {
  return at::empty_symint(with_columns(grad, layout_of(format).k), grad.options());
}

void TransposedCall::check() const {
  const ArgumentChecks checks(kName, "grad", grad);
  checks.on_lead_device("weight", weight);
  check_format_count(kName, format, 1);
  check_packed_weight(kName, "weight", weight, format);
  const std::int64_t n = layout_of(format).n;
  TORCH_CHECK(grad.dim() >= 1 && expect_equal(grad.sym_size(-1), n), kName,
              ": expected grad of shape [..., ", n, "], got ", grad.sym_sizes());
}

Tensor UnpackCall::empty_result() const {
  const packed::Layout layout = layout_of(format);
  return at::empty({layout.n, layout.k}, weight.options().dtype(dtype));
}

void UnpackCall::check() const {
  TORCH_CHECK(weight.defined(), kName, ": expected a tensor as weight, got None");
  check_dense(kName, "weight", weight);
  check_storage(kName, "weight", weight);
  check_format_count(kName, format, 1);
  check_packed_weight(kName, "weight", weight, format);
  check_supported(kName, "dtype", dtype);
}

}  // namespace torch_ops::ops::linear
