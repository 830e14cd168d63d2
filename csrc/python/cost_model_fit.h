// Lets bench/fit_cost_model.py evaluate the planner's own formula with trial constants.
#pragma once

#include <pybind11/pybind11.h>

namespace torch_ops {

void bind_cost_model_fit(pybind11::module_& module);

}  // namespace torch_ops
