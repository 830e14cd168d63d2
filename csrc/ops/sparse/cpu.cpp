// The sparse operators on the CPU.
#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

#include "ops/binding/parallel.h"
#include "ops/sparse/call.h"
#include "torch_ops/core/sparse/row_products.h"

namespace torch_ops::ops::sparse {
namespace {

// A task should take longer than waking a thread does.
constexpr std::int64_t kLeastTaskTiles = 8;

Tensor contiguous_as(const Tensor& tensor, at::ScalarType dtype) {
  const bool is_plain = tensor.scalar_type() == dtype && !tensor.is_conj() && !tensor.is_neg();
  return is_plain ? tensor.contiguous()
                  : tensor.to(dtype).resolve_conj().resolve_neg().contiguous();
}

// op(A) @ x. Unless `is_final`, the sums stay in double precision, so that alpha and y are applied
// before any rounding.
Tensor sums_of(const SparseCall& call, bool is_final) {
  const SparseOperand a = call.operand();
  const Pattern pattern = view_pattern(call.name(), a.pattern, a.shape);
  const at::ScalarType dtype = at::toOpMathType(call.x.scalar_type());
  const Tensor x = contiguous_as(call.x, dtype);
  const Tensor values = contiguous_as(call.conjugate ? a.values.conj() : a.values, dtype);
  const std::int64_t width = call.is_vector ? 1 : x.size(1);
  at::DimVector shape(x.sizes());
  shape.front() = a.shape.rows;
  const at::ScalarType wide = x.is_complex() ? at::kComplexDouble : at::kDouble;
  Tensor sums = at::empty(shape, x.options().dtype(is_final ? dtype : wide));
  AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES(dtype, "spmm", [&] {
    using Sum = std::conditional_t<c10::is_complex<scalar_t>::value, c10::complex<double>, double>;
    const RowProducts<scalar_t, Sum> products{
        .pattern = pattern,
        .values = values.const_data_ptr<scalar_t>(),
        .x = x.const_data_ptr<scalar_t>(),
        .width = width,
        .rounded = is_final ? sums.mutable_data_ptr<scalar_t>() : nullptr,
        .unrounded = is_final ? nullptr : sums.mutable_data_ptr<Sum>()};
    for_each_range_in_parallel(
        a.shape.tiles(), kLeastTaskTiles / std::max<std::int64_t>(width, 1),
        [&](std::int64_t begin, std::int64_t end) { products.write(begin, end); });
  });
  return sums;
}

// In x's dtype, or still to be rounded to that.
Tensor product_of(const SparseCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return call.scaled_and_added(sums_of(call, call.alpha.equal(1) && !call.reads_y()));
}

Tensor product_cpu(const SparseCall& call) {
  call.check();
  return product_of(call).to(call.x.scalar_type());
}

void product_out_cpu(const SparseCall& call, const Tensor& out) {
  call.check(&out);
  out.copy_(product_of(call));
}

Tensor sampled_cpu(const SampledCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensor out = call.empty_result();
  const sparse::Shape shape = call.shape();
  const auto [rows, columns] =
      decode_pattern(call.pattern, shape.rows, shape.columns, shape.entries);
  // Each entry gathers a row of both matrices, so this bounds the temporaries.
  const std::int64_t run = ceil_div(1 << 20, std::max<std::int64_t>(call.left.size(1), 1));
  for (std::int64_t first = 0; first < shape.entries; first += run) {
    const auto part = [&](const Tensor& whole) { return whole.slice(0, first, first + run); };
    const Tensor terms = call.left.index_select(0, part(rows)).to(out.scalar_type());
    part(out).copy_(terms.mul_(call.right.index_select(0, part(columns))).sum(1));
  }
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  implement_products<product_cpu, product_out_cpu>(library);
  implement<SampledCall, sampled_cpu>(library);
}

}  // namespace torch_ops::ops::sparse
