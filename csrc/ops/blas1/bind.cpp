#include "ops/binding/fast_path.h"
#include "ops/blas1/call.h"

namespace torch_ops::ops::blas1 {

TORCH_OPS_BINDINGS(module) {
  bind_fast_path<Scale, ScaleByTensor>(module);
  bind_fast_path<ScaleInPlace, ScaleByTensorInPlace>(module);
  bind_fast_path<Saxpy, SaxpyByTensor>(module);
  bind_fast_path<SaxpyInPlace, SaxpyByTensorInPlace>(module);
  bind_fast_path<DotCall>(module);
}

}  // namespace torch_ops::ops::blas1
