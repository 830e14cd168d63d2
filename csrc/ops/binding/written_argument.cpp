// For operators that write arguments: bumps their version counters, so that autograd notices, and
// refuses inference tensors outside inference mode, as PyTorch's own operators do.
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/autograd/variable.h>

#include "ops/binding/boxed_kernels.h"

namespace torch_ops::ops {
namespace {

void count_the_write(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  const std::span arguments = arguments_of(op, *stack);
  c10::SmallVector<at::Tensor, 2> written;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    if (!is_written(argument)) continue;
    written.push_back(arguments[i].toTensor());
    TORCH_CHECK(!written.back().is_inference() || c10::InferenceMode::is_enabled(), python_name(op),
                ": ", argument.name(),
                " is an inference tensor, which can be written only in inference mode");
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  for (const at::Tensor& tensor : written) torch::autograd::impl::bump_version(tensor);
}

}  // namespace

void register_written_argument(torch::Library& library, const char* name) {
  register_boxed<count_the_write>(library, name, c10::DispatchKey::ADInplaceOrView);
}

}  // namespace torch_ops::ops
