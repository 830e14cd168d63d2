// The level-1 operators on the CPU, by PyTorch's own.

#include "ops/blas1/call.h"

namespace torch_ops::ops::blas1 {
namespace {

Tensor axpy_cpu(const AxpyCall& call) {
  call.check(/*in_place=*/false);
  return call.empty_result().copy_(call.by_pytorch());
}

void axpy_in_place_cpu(const AxpyCall& call) {
  call.check(/*in_place=*/true);
  call.target().copy_(call.by_pytorch());
}

Tensor dot_cpu(const DotCall& call) {
  call.check();
  return call.by_pytorch();
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  implement_all<axpy_cpu, axpy_in_place_cpu, dot_cpu>(library);
}

}  // namespace torch_ops::ops::blas1
