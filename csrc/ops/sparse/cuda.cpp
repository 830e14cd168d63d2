// The sparse operators on CUDA.
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGuard.h>

#include "ops/binding/launching_cuda.h"
#include "ops/binding/tensor_layout.h"
#include "ops/sparse/cusparse_cuda.h"

namespace torch_ops::ops::sparse {
namespace {

sparse::ValueType value_type(const Tensor& tensor) {
  return {to_dtype(c10::toRealValueType(tensor.scalar_type())), tensor.is_complex()};
}

bool has_dense_rows(const Tensor& dense) {
  return dense.dim() == 1 || dense.size(1) == 1 || dense.stride(1) == 1;
}

Tensor with_dense_rows(const Tensor& dense) {
  return has_dense_rows(dense) ? dense : dense.contiguous();
}

// A view costs a microsecond, so it is made only if needed.
Tensor broadcast_like(const Tensor& dense, const Tensor& out) {
  return dense.sizes() == out.sizes() ? dense : dense.expand(out.sizes());
}

sparse::DenseRows<const void> lower(const Tensor& dense) {
  return {dense.const_data_ptr(), dense.stride(0)};
}

void multiply_into(const SparseCall& call, const Tensor& out) {
  if (out.numel() == 0) return;
  const c10::cuda::CUDAGuard device(out.device());
  const SparseOperand a = call.operand();
  const Tensor values = aligned_and_contiguous(a.values);
  const bool is_spread_out =
      call.x.stride(0) * call.x.element_size() > sparse::Product::kMaxXStrideBytes;
  const Tensor x =
      is_spread_out ? call.x.clone(at::MemoryFormat::Contiguous) : with_dense_rows(call.x);
  const Tensor y = call.reads_y() ? with_dense_rows(broadcast_like(*call.y, out)) : Tensor();
  const sparse::Product product{.pattern = view_pattern(call.name(), a.pattern, a.shape),
                                .traits = sparse::Traits::from_bits(a.traits),
                                .type = value_type(x),
                                .values = values.const_data_ptr(),
                                .conjugate = call.conjugate && x.is_complex(),
                                .width = call.is_vector ? 1 : x.size(1),
                                .x = lower(x),
                                .y = y.defined() ? lower(y) : sparse::DenseRows<const void>{},
                                .out = {out.mutable_data_ptr(), out.stride(0)},
                                .alpha = std::complex<double>(call.alpha.toComplexDouble()),
                                .beta = std::complex<double>(call.beta.toComplexDouble())};
  naming_the_op(call.name(), [&] {
    if (call.backend == "cusparse" && try_cusparse(call, product, out)) return;
    const at::DataPtr workspace = allocate_workspace(workspace_bytes(product));
    launch_product(product, workspace.get(), c10::cuda::getCurrentCUDAStream());
  });
}

Tensor product_cuda(const SparseCall& call) {
  const at::SymDimVector shape = call.check();
  Tensor out = at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(shape), call.x.scalar_type(),
                                      call.x.device(), std::nullopt);
  multiply_into(call, out);
  return out;
}

void product_out_cuda(const SparseCall& call, const Tensor& out) {
  call.check(&out);
  if (!has_dense_rows(out) || may_overlap(out, call.x) || may_overlap(out, call.operand().values) ||
      (call.reads_y() && overlaps_partly(*call.y, out))) {
    out.copy_(product_cuda(call));
  } else {
    multiply_into(call, out);
  }
}

Tensor sampled_cuda(const SampledCall& call) {
  Tensor out = call.empty_result();
  const c10::cuda::CUDAGuard device(out.device());
  const Tensor left = with_dense_rows(call.left);
  const Tensor right = with_dense_rows(call.right);
  naming_the_op(SampledCall::kName, [&] {
    sparse::launch_sampled_product(
        {view_pattern(SampledCall::kName, call.pattern, call.shape()), value_type(left),
         left.size(1), lower(left), lower(right), out.mutable_data_ptr()},
        c10::cuda::getCurrentCUDAStream());
  });
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) {
  implement_products<product_cuda, product_out_cuda>(library);
  implement<SampledCall, sampled_cuda>(library);
}

}  // namespace torch_ops::ops::sparse
