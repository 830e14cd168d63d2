// The sparse operators on the CPU: the same results, with no claim to speed.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "ops/sparse/call.h"

namespace torch_ops::ops::sparse {
namespace {

// Calls visit(first entry, rows, columns) for runs of entries short enough to gather a row for
// each.
template <class Visit>
void for_each_run(const Tensor& pattern, const sparse::Shape& shape, std::int64_t width,
                  Visit visit) {
  const auto [rows, columns] = decode_pattern(pattern, shape.rows, shape.columns, shape.entries);
  const std::int64_t length = ceil_div(1 << 20, std::max<std::int64_t>(width, 1));
  for (std::int64_t first = 0; first < shape.entries; first += length) {
    visit(first, rows.slice(0, first, first + length), columns.slice(0, first, first + length));
  }
}

// In double precision, since a row's terms are added one after another.
Tensor unrounded_product(const SparseCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const SparseOperand a = call.operand();
  const Tensor x = as_columns(call.x);
  const Tensor values = as_columns(call.conjugate ? a.values.conj() : a.values);
  const at::ScalarType wide = x.is_complex() ? at::kComplexDouble : at::kDouble;
  const Tensor sums = at::zeros({a.shape.rows, x.size(1)}, x.options().dtype(wide));
  for_each_run(a.pattern, a.shape, x.size(1),
               [&](std::int64_t first, const Tensor& rows, const Tensor& columns) {
                 const Tensor terms = x.index_select(0, columns).to(wide);
                 sums.index_add_(0, rows, terms.mul_(values.narrow(0, first, rows.size(0))));
               });
  return call.scaled_and_added(call.is_vector ? sums.squeeze(1) : sums);
}

Tensor product_cpu(const SparseCall& call) {
  const at::SymDimVector shape = call.check();
  return at::empty_symint(shape, call.x.options()).copy_(unrounded_product(call));
}

void product_out_cpu(const SparseCall& call, const Tensor& out) {
  call.check(&out);
  out.copy_(unrounded_product(call));
}

Tensor sampled_cpu(const SampledCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensor out = call.empty_result();
  for_each_run(call.pattern, call.shape(), call.left.size(1),
               [&](std::int64_t first, const Tensor& rows, const Tensor& columns) {
                 const Tensor terms = call.left.index_select(0, rows).to(out.scalar_type());
                 out.narrow(0, first, rows.size(0))
                     .copy_(terms.mul_(call.right.index_select(0, columns)).sum(1));
               });
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  implement_products<product_cpu, product_out_cpu>(library);
  implement<SampledCall, sampled_cpu>(library);
}

}  // namespace torch_ops::ops::sparse
