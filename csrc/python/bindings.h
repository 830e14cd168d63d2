// The parts of torch_ops._C.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_ops {

void bind_cost_model_fit(pybind11::module_& module);
void bind_numpy_front(pybind11::module_& module);
void bind_planning(pybind11::module_& module);

// Only in a build with nvcc.
void bind_compiler(pybind11::module_& module);
void bind_runtime(pybind11::module_& module);

}  // namespace torch_ops
