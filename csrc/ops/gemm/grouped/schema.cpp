// Defines the grouped operators, and gives them their results' shapes.
#include "ops/gemm/grouped/call.h"

namespace torch_ops::ops::grouped {

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define<GroupedCall, ExpertsCall, TransposedCall, OuterCall, TopExpertsCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, Meta, library) {
  implement_by_empty_result<GroupedCall, ExpertsCall, TransposedCall, OuterCall, TopExpertsCall>(
      library);
}

}  // namespace torch_ops::ops::grouped
