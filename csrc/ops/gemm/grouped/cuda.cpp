// grouped_linear on CUDA, and the products that give its gradients.
#include "ops/gemm/grouped/cuda.h"

#include <ATen/ops/_grouped_mm.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "ops/gemm/grouped/parts.h"
#include "ops/gemm/grouped/product_cuda.h"

namespace torch_ops::ops::grouped {
namespace {

Product product_of(const GroupedCall& call) {
  return {
      {GroupedCall::kName, call.x.size(0), call.x.scalar_type(), call.batch_invariant, call.plan},
      call.stack(),
      call.bias};
}

Tensor grouped_cuda(const GroupedCall& call) {
  call.check();
  const c10::cuda::CUDAGuard device(call.x.device());
  Tensor out = call.empty_result();
  if (out.numel() == 0 || call.weights.size(0) == 0) return out.zero_();
  Product product = product_of(call);
  const Tensor x = with_aligned_rows(call.x);
  const Tensor offsets = call.offsets.contiguous();
  product.read(x);
  product.run(x.const_data_ptr(), out.mutable_data_ptr(),
              {.offsets = index_vector(offsets), .zeroes_unclaimed_rows = true});
  return out;
}

Tensor outer_cuda(const OuterCall& call) {
  call.check();
  const c10::cuda::CUDAGuard device(call.left.device());
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  const Tensor left = aligned_and_contiguous(call.left);
  const Tensor right = aligned_and_contiguous(call.right);
  const std::int64_t groups = call.offsets.size(0);
  // Except for bfloat16 on Hopper, PyTorch's grouped product reads the offsets on the host. It also
  // refuses the strides that a contiguous tensor of one row may have.
  const bool suits_pytorch =
      left.scalar_type() == at::kBFloat16 && describe_device(stream).compute_capability == 90 &&
      left.size(0) > 1 && std::min({groups, left.numel(), right.numel()}) > 0 && groups < 1024 &&
      left.size(1) % 8 == 0 && right.size(1) % 8 == 0 &&
      std::max({left.numel(), right.numel(), groups * left.size(1) * right.size(1)}) <=
          std::numeric_limits<int>::max();
  if (suits_pytorch) {
    return at::_grouped_mm(left.t(), right, sound_offsets(call.offsets, left.size(0)).to(at::kInt));
  }
  Tensor out = call.empty_result();
  const Tensor offsets = call.offsets.contiguous();
  naming_the_op(OuterCall::kName, [&] {
    launch_grouped_outer_product(
        {left.size(0), left.size(1), right.size(1), static_cast<int>(groups),
         to_dtype(left.scalar_type()), left.const_data_ptr(), right.const_data_ptr(),
         index_vector(offsets), out.mutable_data_ptr()},
        stream);
  });
  return out;
}

}  // namespace

PlanNames cuda_plan_names(const GroupedCall& call) {
  const c10::cuda::CUDAGuard device(call.x.device());
  return {product_of(call).plan_names()};
}

linear::LinearExplanation explain_cuda(const GroupedCall& call) {
  const c10::cuda::CUDAGuard device(call.x.device());
  return product_of(call).explain();
}

TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) {
  implement<GroupedCall, grouped_cuda>(library);
  implement<TransposedCall, transposed_product>(library);
  implement<OuterCall, outer_cuda>(library);
}

}  // namespace torch_ops::ops::grouped
