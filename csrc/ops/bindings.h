// The parts of torch_ops._ops that only a CUDA build has.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_ops::ops {

void bind_kernel(pybind11::module_& module);
void bind_copies(pybind11::module_& module);
void bind_foreign_memory(pybind11::module_& module);

}  // namespace torch_ops::ops
