// What L2 should do with the lines that a copy reads.
#pragma once

#include <cstdint>

namespace torch_ops::device {

using CachePolicy = std::uint64_t;

// The other policy is evict_unchanged, not evict_normal. Hopper merges the reads that the SMs of a
// GPC make of one line, but not those marked evict_normal, and every block reads the same x.
__device__ __forceinline__ CachePolicy cache_policy(bool evict_first) {
  CachePolicy first;
  CachePolicy unchanged;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(unchanged));
  return evict_first ? first : unchanged;
}

}  // namespace torch_ops::device
