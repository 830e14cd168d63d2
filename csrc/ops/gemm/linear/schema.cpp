// Defines the linear operators, and gives them their results' shapes.
#include "ops/gemm/linear/meta.h"

namespace torch_ops::ops::linear {

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_with_out<LinearCall>(library);
  define<GatedCall, MultiCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  implement_meta<LinearCall, GatedCall, MultiCall>(library);
}

}  // namespace torch_ops::ops::linear
