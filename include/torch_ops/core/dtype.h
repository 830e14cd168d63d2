#pragma once

#include <cstdint>

#include "torch_ops/core/error.h"

namespace torch_ops {

enum class DType : std::uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int size_bytes(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
      return 4;
    case DType::kFloat64:
      return 8;
  }
  throw Error("unknown dtype");
}

constexpr DType accumulator_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

}  // namespace torch_ops
