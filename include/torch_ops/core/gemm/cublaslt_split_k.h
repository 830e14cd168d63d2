// A fault of cuBLAS 13.1's split-K, and the way round it.
//
// Its 16-bit Hopper kernels give each of `split` blocks floor(K / split) terms, rounded up to a
// multiple of 64. Where that rounds nothing up, no block sums the last K % split terms.
#pragma once

#include <cstdint>

namespace torch_ops::cublaslt {

// The id of those kernels. The older ones are sound; newer ones are untried, and so not trusted.
inline constexpr std::uint32_t kFirstFaultyAlgorithm = 66;

constexpr bool drops_terms(std::int64_t k, std::int64_t split) {
  return split > 1 && k / split % 64 == 0 && k % split != 0;
}

// The largest split up to the given one that sums all of K.
constexpr std::int32_t sound_split(std::uint32_t algorithm_id, std::int64_t k, std::int32_t split) {
  if (algorithm_id < kFirstFaultyAlgorithm || !drops_terms(k, split)) return split;
  if (split > k) return static_cast<std::int32_t>(k);
  while (drops_terms(k, split)) --split;
  return split;
}

// For PyTorch's own products, whose split we cannot choose. It is never more than a Hopper's SMs,
// and never so large that a block gets fewer than 64 terms.
constexpr bool may_drop_terms(std::int64_t k) {
  constexpr std::int64_t kMostSms = 144;
  for (std::int64_t split = 2; split <= kMostSms && split <= k / 64; ++split) {
    if (drops_terms(k, split)) return true;
  }
  return false;
}

}  // namespace torch_ops::cublaslt
