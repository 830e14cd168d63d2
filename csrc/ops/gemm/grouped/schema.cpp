// Defines the grouped operators, and gives them their results' shapes.
#include "ops/gemm/grouped/call.h"

namespace torch_ops::ops::grouped {
namespace {

template <class Call>
auto checked_empty_result(const Call& call) {
  call.check();
  return call.empty_result();
}

template <class... Calls>
void implement_meta(torch::Library& library) {
  (implement<Calls, checked_empty_result<Calls>>(library), ...);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define<GroupedCall, ExpertsCall, TransposedCall, OuterCall, TopExpertsCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  implement_meta<GroupedCall, ExpertsCall, TransposedCall, OuterCall, TopExpertsCall>(library);
}

}  // namespace torch_ops::ops::grouped
