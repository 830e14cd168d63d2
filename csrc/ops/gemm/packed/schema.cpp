// Defines the packed operators, and gives them their results' shapes.
#include "ops/gemm/linear/meta.h"
#include "ops/gemm/packed/call.h"

namespace torch_ops::ops::linear {

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_with_out<PackedCall>(library);
  define<PackedGatedCall, PackedMultiCall, TransposedCall, UnpackCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  implement_meta<PackedCall, PackedGatedCall, PackedMultiCall>(library);
  implement_by_empty_result<TransposedCall, UnpackCall>(library);
}

}  // namespace torch_ops::ops::linear
