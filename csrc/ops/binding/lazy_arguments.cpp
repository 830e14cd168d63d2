// Replaces lazily negated or conjugated arguments with plain copies. PyTorch's own fallback will
// not do: it copies without checking the storage, and expects an operator to return what it writes.
#include <utility>
#include <vector>

#include "ops/binding/boxed_kernels.h"
#include "ops/binding/storage_check.h"

namespace torch_ops::ops {
namespace {

template <c10::DispatchKey kLazy>
c10::IValue resolved(std::string_view op, ArgumentName name, const c10::IValue& argument) {
  if (argument.isList()) {
    const c10::impl::GenericList items = argument.toList().copy();
    for (std::size_t i = 0; i < items.size(); ++i) {
      items.set(i, resolved<kLazy>(op, {name.name, i}, items.get(i)));
    }
    return items;
  }
  if (!argument.isTensor() || !argument.toTensor().key_set().has(kLazy)) return argument;
  check_storage(op, name, argument.toTensor());
  return argument.toTensor().clone();
}

template <c10::DispatchKey kLazy>
void resolve_arguments(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  const std::span arguments = arguments_of(op, *stack);
  std::vector<std::pair<Tensor, Tensor>> written_copies;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    const c10::IValue given = std::move(arguments[i]);
    arguments[i] = resolved<kLazy>(python_name(op), argument.name().c_str(), given);
    if (is_written(argument) && given.toTensor().key_set().has(kLazy)) {
      written_copies.emplace_back(given.toTensor(), arguments[i].toTensor());
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kLazy), stack);
  for (const auto& [given, copy] : written_copies) given.copy_(copy);
}

}  // namespace

void register_lazy_arguments(torch::Library& library, const char* name) {
  using enum c10::DispatchKey;
  register_boxed<resolve_arguments<Negative>>(library, name, Negative);
  register_boxed<resolve_arguments<Conjugate>>(library, name, Conjugate);
}

}  // namespace torch_ops::ops
