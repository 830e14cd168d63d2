// Defines the linear operators, and gives them their results' shapes.
#include "ops/gemm/linear/meta.h"

namespace torch_ops::ops::linear {
namespace {

std::vector<Tensor> slopes_meta(const SlopesCall& call) {
  call.check();
  std::vector<Tensor> results(call.is_gated() ? 3 : 2);
  for (Tensor& each : results) each = empty_result(call.layer());
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_with_out<LinearCall>(library);
  define<GatedCall, MultiCall, SlopesCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  implement_meta<LinearCall, GatedCall, MultiCall>(library);
  implement<SlopesCall, slopes_meta>(library);
}

}  // namespace torch_ops::ops::linear
