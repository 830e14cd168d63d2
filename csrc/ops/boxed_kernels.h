// For kernels that serve many operators, and so find their arguments on a stack.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <array>
#include <span>
#include <string_view>

namespace torch_ops::ops {

// These write their first argument and return nothing.
inline constexpr std::array kWriters{"linear_out", "gemm_out",      "scale_",   "scale_.Tensor",
                                     "saxpy_",     "saxpy_.Tensor", "spmv_out", "spmm_out"};
inline constexpr std::array kFunctionalOps{
    "linear", "gated_linear", "linear_multi", "gemm", "scale", "scale.Tensor",
    "saxpy",  "saxpy.Tensor", "dot",          "spmv", "spmm",  "sampled_product"};

inline std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op,
                                           torch::jit::Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

inline std::string_view python_name(const c10::OperatorHandle& op) {
  const std::string_view qualified = op.schema().name();
  const std::string_view name = qualified.substr(qualified.rfind(':') + 1);
  return name.substr(0, name.rfind("_out"));
}

template <auto kFunction>
void register_boxed(torch::Library& library, c10::DispatchKey key,
                    std::span<const char* const> names) {
  for (const char* name : names) {
    library.impl(name, key, torch::CppFunction::makeFromBoxedFunction<kFunction>());
  }
}

template <auto kFunction>
void register_boxed_for_all(torch::Library& library, c10::DispatchKey key) {
  register_boxed<kFunction>(library, key, kWriters);
  register_boxed<kFunction>(library, key, kFunctionalOps);
}

}  // namespace torch_ops::ops
