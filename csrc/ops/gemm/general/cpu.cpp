// gemm on the CPU, by PyTorch's own product.
#include <ATen/ops/empty.h>

#include "ops/gemm/general/call.h"

namespace torch_ops::ops::gemm {
namespace {

Tensor gemm_cpu(const GemmCall& call) {
  const at::SymDimVector shape = call.check();
  return at::empty_symint(shape, call.a.options()).copy_(call.by_pytorch());
}

void gemm_out_cpu(const GemmCall& call, const Tensor& out) {
  call.check(&out);
  out.copy_(call.by_pytorch());
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  implement<GemmCall, gemm_cpu, gemm_out_cpu>(library);
}

}  // namespace torch_ops::ops::gemm
