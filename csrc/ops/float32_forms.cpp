// The operators with out_dtype=torch.float32 built in. AOTInductor's runtime reads a dtype argument
// by another numbering than its compiler wrote it in, so the Inductor pass puts these in its place.
#include <torch/library.h>

#include "ops/blas1.h"
#include "ops/linear.h"

namespace torch_ops::ops {
namespace {

Tensor linear_float32(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                      std::optional<std::string_view> activation,
                      const std::optional<Tensor>& residual, bool batch_invariant,
                      std::optional<std::string_view> plan) {
  return LinearCall{x, weight, bias, activation, residual, at::kFloat, batch_invariant, plan}
      .dispatch();
}

void linear_out_float32(const Tensor& out, const Tensor& x, const Tensor& weight,
                        const std::optional<Tensor>& bias,
                        std::optional<std::string_view> activation,
                        const std::optional<Tensor>& residual, bool batch_invariant,
                        std::optional<std::string_view> plan) {
  LinearCall{x, weight, bias, activation, residual, at::kFloat, batch_invariant, plan}.dispatch_out(
      out);
}

Tensor dot_float32(const Tensor& x, const Tensor& y) {
  return DotCall{x, y, at::kFloat}.dispatch();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  const auto define = [&](const std::string& schema, auto function) {
    library.def(schema.c_str(),
                torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
  };
  const std::string layer =
      "Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? residual=None, "
      "bool batch_invariant=False, str? plan=None)";
  define("_linear_float32(" + layer + " -> Tensor", linear_float32);
  define("_linear_out_float32(Tensor(a!) out, " + layer + " -> ()", linear_out_float32);
  define("_dot_float32(Tensor x, Tensor y) -> Tensor", dot_float32);
}

}  // namespace torch_ops::ops
