#pragma once

#include <cstdint>

#include "torch_ops/core/gemm/weight_stack.h"

namespace torch_ops::device {

// Bypasses L1, which may hold stale lines while the previous kernel still runs.
__device__ __forceinline__ std::int64_t load_index(IndexVector indices, std::int64_t at) {
  if (indices.is_int64) return __ldcg(static_cast<const long long*>(indices.data) + at);
  return __ldcg(static_cast<const int*>(indices.data) + at);
}

// -1 unless it is one of the groups.
__device__ __forceinline__ int valid_group(std::int64_t index, int groups) {
  return 0 <= index && index < groups ? static_cast<int>(index) : -1;
}

__device__ __forceinline__ std::int64_t load_offset(IndexVector offsets, int group,
                                                    std::int64_t rows) {
  return min(max(load_index(offsets, group), std::int64_t{0}), rows);
}

}  // namespace torch_ops::device
