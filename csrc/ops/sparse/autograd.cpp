// The sparse products' gradients, and their autocast rule.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ops/binding/differentiation.h"
#include "ops/binding/storage_check.h"
#include "ops/sparse/call.h"

namespace torch_ops::ops::sparse {
namespace {

// Its forward computes nothing: it is handed the result, and only records the history.
class SparseFunction : public torch::autograd::Function<SparseFunction> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& values,
                        const std::optional<Tensor>& /*y*/, const SparseCall* call,
                        const Tensor* result) {
    const auto for_x = [&](const std::optional<Tensor>& tensor) {
      return x.requires_grad() ? tensor.value_or(Tensor()) : Tensor();
    };
    context->save_for_backward({values.requires_grad() ? x : Tensor(), for_x(values), call->pattern,
                                for_x(call->transposed_values), for_x(call->transposed_pattern)});
    auto& facts = context->saved_data;
    facts["alpha"] = call->alpha.conj();
    if (call->has_y()) facts["beta"] = call->beta.conj();
    facts["rows"] = call->rows;
    facts["columns"] = call->columns;
    facts["entries"] = values.sym_size(0);
    facts["traits"] = call->traits;
    facts["transposed_traits"] = call->transposed_traits;
    facts["transpose"] = call->transpose;
    facts["conjugate"] = call->conjugate;
    facts["backend"] = std::string(call->backend);
    return *result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const char* op = grads[0].dim() == 1 ? "spmv's backward" : "spmm's backward";
    const Tensor grad = readable_gradient(op, grads[0]);
    auto& facts = context->saved_data;
    const at::Scalar alpha = facts["alpha"].toScalar();
    const bool transpose = facts["transpose"].toBool();
    const bool conjugate = facts["conjugate"].toBool();
    const auto if_defined = [](const Tensor& tensor) {
      return tensor.defined() ? std::optional(tensor) : std::nullopt;
    };

    variable_list result(5);
    if (context->needs_input_grad(0)) {
      result[0] = dispatch(SparseCall{{.x = grad,
                                       .y = std::nullopt,
                                       .alpha = alpha,
                                       .beta = 0,
                                       .values = saved[1],
                                       .pattern = saved[2],
                                       .rows = facts["rows"].toSymInt(),
                                       .columns = facts["columns"].toSymInt(),
                                       .traits = facts["traits"].toInt(),
                                       .transposed_values = if_defined(saved[3]),
                                       .transposed_pattern = if_defined(saved[4]),
                                       .transposed_traits = facts["transposed_traits"].toInt(),
                                       .transpose = !transpose,
                                       .conjugate = !conjugate,
                                       .backend = facts["backend"].toStringView()},
                                      /*is_vector=*/grad.dim() == 1});
    }
    if (context->needs_input_grad(1)) {
      check_storage(op, "x", saved[0]);
      const Tensor outer = as_columns(grad);
      const Tensor inner = as_columns(saved[0]).conj();
      const Tensor sums = dispatch(SampledCall{transpose ? inner : outer, transpose ? outer : inner,
                                               saved[2], facts["entries"].toSymInt()})
                              .mul(alpha);
      result[1] = (conjugate ? sums.conj().resolve_conj() : sums).to(grad.scalar_type());
    }
    // The engine sums it down to y's shape.
    if (facts.count("beta") > 0 && context->needs_input_grad(2))
      result[2] = grad.mul(facts["beta"].toScalar());
    return result;
  }
};

Tensor product_autograd(const SparseCall& call) {
  if (!call.any_input(is_differentiated)) return dispatch_below_autograd(call);
  TORCH_CHECK(!needs_pytorchs_operators(call), call.name(),
              ": there are no forward-mode or torch.func derivatives");
  const Tensor result = dispatch_below_autograd(call);
  return SparseFunction::apply(call.x, call.values, call.y, &call, &result);
}

// Casting the matrix at every call would cost more than the product, so x and y take its dtype.
Tensor product_autocast(const SparseCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard below(c10::autocast_dispatch_keyset);
  const auto cast = [&](const Tensor& dense) {
    const bool is_eligible =
        dense.is_floating_point() && dense.scalar_type() != at::kDouble && call.values.defined();
    if (!is_eligible) return dense;
    return cast_if_stored(
        dense, [&](const Tensor& stored) { return stored.to(call.values.scalar_type()); });
  };
  const auto with_cast_operands = [&](const Tensor& x, const auto& y, const auto&... rest) {
    return dispatch(SparseCall{{cast(x), call.has_y() ? cast(*y) : y, rest...}, call.is_vector});
  };
  return std::apply(with_cast_operands, fields_of(SpmvCall{call}));
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  implement_products<product_autograd, dispatch_out_undifferentiated<SparseCall>>(library);
  library.impl("sampled_product", torch::autograd::autogradNotImplementedFallback());
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCPU, library) {
  implement_products<product_autocast>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, AutocastCUDA, library) {
  implement_products<product_autocast>(library);
}

}  // namespace torch_ops::ops::sparse
