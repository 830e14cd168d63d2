#pragma once

#include <cstdint>

namespace torch_ops {

enum class DType : std::uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int size_bytes(DType dtype) {
  if (dtype == DType::kFloat64) return 8;
  return dtype == DType::kFloat32 ? 4 : 2;
}

constexpr DType accumulator_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

}  // namespace torch_ops
