// Tensors whose elements cannot be read through their strides: those of another layout, and those
// that lack the memory, as FSDP leaves a parameter between its uses.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "ops/binding/argument_checks.h"

namespace torch_ops::ops {

inline bool is_dense(const Tensor& tensor) {
  return !tensor.is_nested() && tensor.layout() == at::kStrided && !tensor.is_quantized();
}

// True of most arguments, which then need neither of the slower checks below.
inline bool is_plain_and_stored(const Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr auto kPlainKeys = c10::DispatchKeySet(
      {CPU, CUDA, AutogradFunctionality, ADInplaceOrView, AutocastCPU, AutocastCUDA});
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::Storage& storage = impl.unsafe_storage();
  return (impl.key_set() | kPlainKeys) == kPlainKeys && storage &&
         !impl.has_symbolic_sizes_strides() && impl.is_contiguous() &&
         (impl.storage_offset() + impl.numel()) * impl.itemsize() <= storage.nbytes();
}

// Whether some of its elements lie beyond its storage. Never so for a tensor that does not keep
// its values there: a meta, fake, sparse or wrapped one.
bool outgrows_storage(const Tensor& tensor);

// These raise for an unreadable tensor. ArgumentChecks applies both to every tensor that it is
// shown.
void check_dense(std::string_view op, ArgumentName name, const Tensor& tensor);
void check_storage(std::string_view op, ArgumentName name, const Tensor& tensor);

// For autocast, which runs before the checks. Casting an unreadable tensor would crash or fail
// obscurely, so it is passed on unchanged for the checks to refuse.
inline Tensor cast_if_stored(const Tensor& tensor, auto cast) {
  return is_dense(tensor) && !outgrows_storage(tensor) ? cast(tensor) : tensor;
}

}  // namespace torch_ops::ops
