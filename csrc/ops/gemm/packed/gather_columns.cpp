// x[..., order], for a packed weight whose columns are stored in that order. It is index_select,
// but on a GPU it overlaps with the products before and after it.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/binding/argument_checks.h"
#include "ops/binding/differentiation.h"
#include "ops/binding/tensor_layout.h"
#ifdef TORCH_OPS_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/binding/launching_cuda.h"
#include "torch_ops/gemm.h"
#endif

namespace torch_ops::ops::linear {
namespace {

struct GatherCall {
  static constexpr const char* kName = "_gather_columns";
  static constexpr Schema kSchema{kName, "Tensor x, Tensor order", "Tensor"};

  const Tensor& x;
  const Tensor& order;

  void check() const {
    const ArgumentChecks checks(kName, "x", x);
    checks.on_lead_device("order", order);
    TORCH_CHECK(order.scalar_type() == at::kInt && order.dim() == 1 && x.dim() >= 1 &&
                    expect_equal(x.sym_size(-1), order.sym_size(0)),
                kName, ": expected x of shape [..., K] and an int32 order of shape [K], got ",
                x.sym_sizes(), " and ", name_of(order.scalar_type()), " of shape ",
                order.sym_sizes());
  }
};

Tensor gather_by_pytorch(const GatherCall& call) {
  call.check();
  return call.x.index_select(-1, call.order).contiguous();
}

Tensor gather_autograd(const GatherCall& call) {
  return is_differentiated(call.x) ? gather_by_pytorch(call) : dispatch_below_autograd(call);
}

#ifdef TORCH_OPS_WITH_CUDA
Tensor gather_cuda(const GatherCall& call) {
  call.check();
  const std::int64_t columns = call.order.numel();
  if (call.x.element_size() != 2 || !ColumnGather::takes(columns)) return gather_by_pytorch(call);
  const c10::cuda::CUDAGuard device(call.x.device());
  const Tensor x = aligned_and_contiguous(call.x);
  const Tensor order = aligned_and_contiguous(call.order);
  Tensor out = at::empty(x.sizes(), x.options());
  const ColumnGather gather{.rows = x.numel() / columns,
                            .columns = static_cast<int>(columns),
                            .x = x.const_data_ptr(),
                            .order = order.const_data_ptr<std::int32_t>(),
                            .out = out.mutable_data_ptr()};
  naming_the_op(GatherCall::kName,
                [&] { launch_column_gather(gather, c10::cuda::getCurrentCUDAStream()); });
  return out;
}
#endif

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) { define<GatherCall>(library); }

TORCH_LIBRARY_IMPL(torch_ops, Autograd, library) {
  implement<GatherCall, gather_autograd>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) { implement<GatherCall, gather_by_pytorch>(library); }

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) { implement<GatherCall, gather_by_pytorch>(library); }

#ifdef TORCH_OPS_WITH_CUDA
TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) { implement<GatherCall, gather_cuda>(library); }
#endif

}  // namespace torch_ops::ops::linear
