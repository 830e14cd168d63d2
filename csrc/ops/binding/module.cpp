// torch_ops._ops. Loading it registers every family's operators and bindings.
#include "ops/binding/module.h"

#include <torch/library.h>

#include <vector>

#include "ops/binding/storage_check.h"

namespace torch_ops::ops {
namespace {

std::vector<void (*)(py::module_&)>& all_bindings() {
  static std::vector<void (*)(py::module_&)> bindings;
  return bindings;
}

}  // namespace

bool add_bindings(void (*bind)(py::module_&)) noexcept {
  all_bindings().push_back(bind);
  return true;
}

// It claims the namespace, to which the families add fragments.
TORCH_LIBRARY(torch_ops, library) { std::ignore = library; }

PYBIND11_MODULE(_ops, module) {
  module.def("check_storage", torch::wrap_pybind_function(
                                  [](const char* op, const char* name, const Tensor& tensor) {
                                    check_storage(op, name, tensor);
                                  }));
  for (const auto bind : all_bindings()) bind(module);
}

}  // namespace torch_ops::ops
