// The order of summation under batch invariance. It follows from a layer's N and K alone.
//
// Most layers sum all of K in one pass. A narrow one with a long K would then leave most SMs idle
// at small M. So its K is cut into segments, each summed from zero, and their sums are added up in
// order. Either the blocks of a cluster take one each, which is split-K, or one block takes them
// one after the other.
#pragma once

#include <cstdint>

namespace torch_ops::sm90 {

// One block's pass over K takes about 1.2 ns for each element, and reading the whole weight takes
// N / 1750 times as long. K is cut if the pass is longer by more than the 4 us that cuBLAS takes to
// start. These numbers decide bits, so they are the same on every GPU.
constexpr int invariant_segments(std::int64_t n, std::int64_t k) {
  const bool is_narrow = n < 1750 && (1750 - n) * k > 6'000'000;
  if (!is_narrow) return 1;
  return k < 7168 ? 4 : 8;
}

}  // namespace torch_ops::sm90
