// torch_ops._C: the part of the kernel library that Python reaches without tensors.
#include <pybind11/pybind11.h>

#include "python/bindings.h"
#include "torch_ops/core/error.h"

namespace torch_ops {

namespace py = pybind11;

PYBIND11_MODULE(_C, module) {
  py::register_local_exception<UnsupportedError>(module, "UnsupportedError", PyExc_RuntimeError);
  py::register_local_exception<OutOfMemoryError>(module, "OutOfMemoryError", PyExc_RuntimeError);

  bind_planning(module);
  bind_numpy_front(module);
  bind_cost_model_fit(module);
#ifdef TORCH_OPS_WITH_CUDA
  bind_compiler(module);
  bind_runtime(module);
#endif
}

}  // namespace torch_ops
