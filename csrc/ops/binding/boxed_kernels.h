// For kernels that serve many operators, and so find their arguments on a stack.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>
#include <string_view>

namespace torch_ops::ops {

inline std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op,
                                           torch::jit::Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// The name for errors: without the namespace, and without the suffix of an out= form.
inline std::string_view python_name(const c10::OperatorHandle& op) {
  const std::string_view qualified = op.schema().name();
  const std::string_view name = qualified.substr(qualified.rfind(':') + 1);
  constexpr std::string_view kSuffix = "_out";
  return name.ends_with(kSuffix) ? name.substr(0, name.size() - kSuffix.size()) : name;
}

template <auto kFunction>
void register_boxed(torch::Library& library, const char* name, c10::DispatchKey key) {
  library.impl(name, key, torch::CppFunction::makeFromBoxedFunction<kFunction>());
}

// These give an operator the kernels of lazy_arguments.cpp, other_layouts.cpp and
// written_argument.cpp.
void register_lazy_arguments(torch::Library& library, const char* name);
void register_other_layouts(torch::Library& library, const char* name);
void register_written_argument(torch::Library& library, const char* name);

}  // namespace torch_ops::ops
