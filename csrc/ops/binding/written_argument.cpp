// PyTorch's bookkeeping for the operators that write their first argument and return nothing.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/variable.h>

#include "ops/binding/boxed_kernels.h"

namespace torch_ops::ops {
namespace {

void count_the_write(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  const at::Tensor written = arguments_of(op, *stack).front().toTensor();
  TORCH_CHECK(!written.is_inference() || c10::InferenceMode::is_enabled(), python_name(op), ": ",
              op.schema().arguments().front().name(),
              " is an inference tensor, which can be written only in inference mode");
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  torch::autograd::impl::bump_version(written);
}

}  // namespace

void register_written_argument(torch::Library& library, const char* name) {
  register_boxed<count_the_write>(library, name, c10::DispatchKey::ADInplaceOrView);
}

}  // namespace torch_ops::ops
