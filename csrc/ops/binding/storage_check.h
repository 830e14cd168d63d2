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

// Whether some of its elements lie beyond its storage. Never so for a tensor that does not keep
// its values there: a meta, fake, sparse or wrapped one.
bool outgrows_storage(const Tensor& tensor);

// These raise for such tensors. ArgumentChecks calls both for every tensor that it is shown.
void check_dense(std::string_view op, ArgumentName name, const Tensor& tensor);
void check_storage(std::string_view op, ArgumentName name, const Tensor& tensor);

// For autocast, which runs before the checks. A cast would crash or fail obscurely, so such a
// tensor goes on as it is, to be refused there.
inline Tensor cast_if_stored(const Tensor& tensor, auto cast) {
  return is_dense(tensor) && !outgrows_storage(tensor) ? cast(tensor) : tensor;
}

}  // namespace torch_ops::ops
