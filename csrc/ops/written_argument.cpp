// PyTorch's bookkeeping for the operators that write their first argument and return nothing.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include <span>

namespace torch_ops::ops {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr std::array kWriters{"linear_out", "gemm_out",      "scale_",   "scale_.Tensor",
                              "saxpy_",     "saxpy_.Tensor", "spmv_out", "spmm_out"};

std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

std::string_view python_name(const c10::OperatorHandle& op) {
  const std::string_view qualified = op.schema().name();
  const std::string_view name = qualified.substr(qualified.rfind(':') + 1);
  return name.substr(0, name.rfind("_out"));
}

void count_the_write(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const at::Tensor written = arguments_of(op, *stack).front().toTensor();
  TORCH_CHECK(!written.is_inference() || c10::InferenceMode::is_enabled(), python_name(op), ": ",
              op.schema().arguments().front().name(),
              " is an inference tensor, which can be written only in inference mode");
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  torch::autograd::impl::bump_version(written);
}

// PyTorch's own fallback for lazily negated or conjugated tensors expects the written one back.
template <DispatchKey kLazy>
void resolve_first(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto is_lazy = [](const at::Tensor& tensor) { return tensor.key_set().has(kLazy); };
  const std::span arguments = arguments_of(op, *stack);
  const at::Tensor written = arguments.front().toTensor();
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor() && is_lazy(argument.toTensor())) argument = argument.toTensor().clone();
  }
  const at::Tensor resolved = arguments.front().toTensor();
  op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, kLazy), stack);
  if (is_lazy(written)) written.copy_(resolved);
}

template <auto kFunction>
void register_for_writers(torch::Library& library) {
  for (const char* name : kWriters)
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<kFunction>());
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, ADInplaceOrView, library) {
  register_for_writers<count_the_write>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, Negative, library) {
  register_for_writers<resolve_first<DispatchKey::Negative>>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, Conjugate, library) {
  register_for_writers<resolve_first<DispatchKey::Conjugate>>(library);
}

}  // namespace torch_ops::ops
