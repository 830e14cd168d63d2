// Tensors over device memory that is not PyTorch's.
#include <ATen/ops/from_blob.h>

#include "ops/binding/module.h"

namespace torch_ops::ops::foreign_memory {
namespace {

// The tensor and its views keep `owner` alive. To autograd, a write to it is one to `alias` too.
at::Tensor tensor_over(std::uintptr_t address, const std::vector<std::int64_t>& shape,
                       at::ScalarType dtype, at::DeviceIndex device, pybind11::object owner,
                       const std::optional<at::Tensor>& alias) {
  const auto release = [kept = owner.release()](void*) {
    if (Py_IsInitialized() == 0) return;
    const pybind11::gil_scoped_acquire locked;
    kept.dec_ref();
  };
  const at::Device place(at::kCUDA, device);
  at::Tensor tensor = at::for_blob(reinterpret_cast<void*>(address), shape)
                          .deleter(release)
                          .options(at::TensorOptions(place).dtype(dtype))
                          .target_device(place)
                          .make_tensor();
  if (alias)
    tensor.unsafeGetTensorImpl()->set_version_counter(
        alias->unsafeGetTensorImpl()->version_counter());
  return tensor;
}

}  // namespace

TORCH_OPS_BINDINGS(module) { module.def("tensor_over", torch::wrap_pybind_function(tensor_over)); }

}  // namespace torch_ops::ops::foreign_memory
