#include "torch_ops/runtime/driver.h"

#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops::runtime {
namespace {

// `version` is that of the typedef: a later one may give a function with another signature.
template <class Function>
void resolve(Function& function, const char* name, unsigned version) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableDefault),
        "look up a driver function");
  require(address != nullptr, "the CUDA driver lacks ", name);
  function = reinterpret_cast<Function>(address);
}

Driver load_driver() {
  Driver table{};
  resolve(table.init, "cuInit", 2000);
  resolve(table.get_error_string, "cuGetErrorString", 6000);
  resolve(table.ctx_get_current, "cuCtxGetCurrent", 4000);
  resolve(table.tensor_map_encode_tiled, "cuTensorMapEncodeTiled", 12000);
  resolve(table.stream_get_green_ctx, "cuStreamGetGreenCtx", 12040);
  resolve(table.green_ctx_get_dev_resource, "cuGreenCtxGetDevResource", 12040);
  return table;
}

}  // namespace

const Driver& driver() {
  static const Driver table = load_driver();
  return table;
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().get_error_string(status, &text);
  fail("the CUDA driver could not ", action, ": ", text != nullptr ? text : "unknown error");
}

}  // namespace torch_ops::runtime
