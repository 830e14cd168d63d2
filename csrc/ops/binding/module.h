// How a family adds functions and classes to torch_ops._ops, from any of its files:
//
//   TORCH_OPS_BINDINGS(module) { module.def(...); }
#pragma once

#include <c10/macros/Macros.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace torch_ops::ops {

namespace py = pybind11;

// Returns a value only so that a static variable's initialiser can call it.
bool add_bindings(void (*bind)(py::module_&)) noexcept;

// NOLINTBEGIN(bugprone-macro-parentheses): `module` is a parameter's name.
#define TORCH_OPS_BINDINGS(module) TORCH_OPS_NAMED_BINDINGS(module, C10_ANONYMOUS_VARIABLE(bind))
#define TORCH_OPS_NAMED_BINDINGS(module, bind)                                           \
  static void bind(py::module_&);                                                        \
  [[maybe_unused]] static const bool C10_CONCATENATE(bind, _added) = add_bindings(bind); \
  static void bind(py::module_& module)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace torch_ops::ops
