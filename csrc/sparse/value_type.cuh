// From a ValueType to the types that kernels take.
#pragma once

#include "torch_ops/device/complex.cuh"
#include "torch_ops/device/element_type.cuh"
#include "torch_ops/sparse.h"

namespace torch_ops::sparse {

using namespace device;

template <class T>
using ValueSum = std::conditional_t<kIsComplex<T>, T, SumOf<T>>;

// Calls function(a value of the type).
template <class Function>
void with_value_type(ValueType type, Function function) {
  if (!type.is_complex) return with_element_type(type.part, function);
  if (type.part == DType::kFloat32) return function(Complex<float>{});
  function(Complex<double>{});
}

}  // namespace torch_ops::sparse
