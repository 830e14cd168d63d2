#include "torch_ops/runtime/driver.h"

#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops::runtime {
namespace {

template <class Function>
void resolve(DriverCall<Function>& call, unsigned version) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(call.name, &address, version, cudaEnableDefault),
        "look up a driver function");
  call.function = reinterpret_cast<Function>(address);
}

Driver load_driver() {
  Driver table;
#define TORCH_OPS_RESOLVE(member, name, version) resolve(table.member, version);
  TORCH_OPS_DRIVER_CALLS(TORCH_OPS_RESOLVE)
#undef TORCH_OPS_RESOLVE
  return table;
}

}  // namespace

const Driver& driver() {
  static const Driver table = load_driver();
  return table;
}

bool Driver::has(CUdevice_attribute feature, int device) const {
  int value = 0;
  check(device_get_attribute(&value, feature, device), "read a device's attribute");
  return value != 0;
}

void Driver::check(CUresult status, std::string_view action) const {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  get_error_string(status, &text);
  const std::string message =
      concat("the CUDA driver could not ", action, ": ", text != nullptr ? text : "unknown error");
  if (status == CUDA_ERROR_NOT_SUPPORTED) throw UnsupportedError(message);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemoryError(message);
  throw Error(message);
}

}  // namespace torch_ops::runtime
