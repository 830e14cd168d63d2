// From a DType to the types that kernels take.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/core/dtype.h"

namespace torch_ops::device {

template <class T>
using SumOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Returns function(a value of the type).
#pragma nv_exec_check_disable
template <class Function>
TORCH_OPS_HOST_DEVICE auto with_element_type(DType dtype, Function function) {
  if (dtype == DType::kFloat16) return function(__half{});
  if (dtype == DType::kBFloat16) return function(__nv_bfloat16{});
  if (dtype == DType::kFloat32) return function(float{});
#ifndef __CUDA_ARCH__
  require(dtype == DType::kFloat64, "unknown dtype");
#endif
  return function(double{});
}

}  // namespace torch_ops::device
