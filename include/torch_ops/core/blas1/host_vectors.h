// Level-1 operands in host memory, and their arithmetic on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "torch_ops/core/dtype.h"

namespace torch_ops {

// As NumPy allows: any stride, negative too, and any alignment.
struct HostVector {
  const std::byte* data = nullptr;
  std::int64_t stride_bytes = 0;
};

struct HostVectors {
  DType dtype = DType::kFloat32;  // Or kFloat64.
  std::int64_t count = 0;
  HostVector x;
  HostVector y;  // Left as it is, there is no y.

  [[nodiscard]] bool has_y() const { return y.data != nullptr; }
  // At most `most` elements, from `first` on.
  [[nodiscard]] HostVectors slice(std::int64_t first, std::int64_t most) const;
  // Copies x or y to contiguous memory.
  void gather(const HostVector& vector, void* destination) const;
};

// out = a * x + y, or a * x. `out` is contiguous and aligned to its elements.
void axpy_on_cpu(const HostVectors& vectors, double a, void* out);

double dot_on_cpu(const HostVectors& vectors);

}  // namespace torch_ops
