// Defines the level-1 operators, and gives them their results' shapes.
#include <ATen/ops/empty.h>

#include "ops/blas1/call.h"

namespace torch_ops::ops::blas1 {
namespace {

Tensor axpy_meta(const AxpyCall& call) {
  call.check(/*in_place=*/false);
  return call.empty_result();
}

void axpy_in_place_meta(const AxpyCall& call) { call.check(/*in_place=*/true); }

Tensor dot_meta(const DotCall& call) {
  call.check();
  return at::empty({}, call.x.options().dtype(call.result_dtype()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define<Scale, ScaleByTensor, ScaleInPlace, ScaleByTensorInPlace>(library);
  define<Saxpy, SaxpyByTensor, SaxpyInPlace, SaxpyByTensorInPlace>(library);
  define<DotCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  implement_all<axpy_meta, axpy_in_place_meta, dot_meta>(library);
}

}  // namespace torch_ops::ops::blas1
