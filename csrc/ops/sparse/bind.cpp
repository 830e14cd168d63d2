#include "ops/binding/fast_path.h"
#include "ops/sparse/call.h"

namespace torch_ops::ops::sparse {

TORCH_OPS_BINDINGS(module) {
  bind_fast_path_with_out<SpmvCall>(module);
  bind_fast_path_with_out<SpmmCall>(module);
  module.def("analyse_csr", torch::wrap_pybind_function_no_gil(analyse_csr));
  module.def("decode_pattern", torch::wrap_pybind_function_no_gil(decode_pattern));
}

}  // namespace torch_ops::ops::sparse
