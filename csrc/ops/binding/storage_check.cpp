#include "ops/binding/storage_check.h"

#include <ATen/EmptyTensor.h>

namespace torch_ops::ops {
namespace {

// torch.func's derivatives hand wrapped inputs to PyTorch's operators. The wrapper hides the
// storage, and its header does not compile outside PyTorch's tree, but making a view checks the
// bounds.
bool wrapped_outgrows_storage(const Tensor& wrapper) {
  try {
    std::ignore = wrapper.unsqueeze(0);
    return false;
  } catch (const c10::Error& error) {
    if (error.msg().find("out of bounds for storage") == std::string::npos) throw;
    return true;
  }
}

bool keeps_values_in_storage(const Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kOtherForms({Functionalize, ZeroTensor, NestedTensor, Quantized});
  const c10::DispatchKeySet keys = tensor.key_set();
  if (keys.has_any(kOtherForms)) return false;
  // A subclass that passes a call on with its own dispatch turned off is an ordinary tensor.
  if (keys.has(Python) && !c10::impl::tls_is_dispatch_key_excluded(Python)) return false;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::Storage& storage = impl.unsafe_storage();
  return storage && storage.device_type() != at::kMeta && !impl.has_symbolic_sizes_strides();
}

std::size_t spanned_bytes(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

}  // namespace

bool outgrows_storage(const Tensor& tensor) {
  if (tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper)) {
    return wrapped_outgrows_storage(tensor);
  }
  return keeps_values_in_storage(tensor) && spanned_bytes(tensor) > tensor.storage().nbytes();
}

void check_dense(std::string_view op, ArgumentName name, const Tensor& tensor) {
  if (is_dense(tensor)) return;
  const auto refuse = [&](const std::string& kind, const char* remedy) {
    TORCH_CHECK(false, op, ": expected a dense tensor as ", name_of(name), ", got ", kind,
                ". Convert it with ", remedy, ".");
  };
  if (tensor.layout() == at::kJagged) refuse("a jagged one", "values() or to_padded_tensor()");
  if (tensor.is_nested()) refuse("a nested one", "to_padded_tensor()");
  if (tensor.is_quantized()) refuse("a quantized one", "dequantize()");
  refuse(c10::str("one with layout ", tensor.layout()), "to_dense()");
}

void check_storage(std::string_view op, ArgumentName name, const Tensor& tensor) {
  TORCH_CHECK(!outgrows_storage(tensor), op, ": the storage of ", name_of(name),
              " is too small for its shape ", tensor.sym_sizes(),
              ". It was freed or shrunk, as FSDP does to a parameter between its uses.");
}

}  // namespace torch_ops::ops
