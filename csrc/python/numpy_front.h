// What torch_ops.numpy calls, once it has checked and converted its arguments.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_ops {

void bind_numpy_front(pybind11::module_& module);

}  // namespace torch_ops
