// Strided copies without temporaries, and without PyTorch. They act on the current device, and do
// not synchronise unless one side is pageable.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "torch_ops/core/element_loop.h"

namespace torch_ops::copy {

// The two sides do not overlap.
struct Region {
  void* to;
  const void* from;
  int element_bytes;  // A power of two up to 16, to which both sides are aligned.
  ElementLoop loop;   // `out` and `y` have the strides of `to`, and `x` those of `from`.

  // Of a run that is adjacent on both sides.
  [[nodiscard]] std::int64_t row_bytes() const;
};

// Whether one DMA transfer can do it: rows, in at most two more dimensions that nest evenly.
bool fits_dma(const Region& region);
void launch_dma(const Region& region, cudaStream_t stream);

// Any layout, with each side on the device or pinned.
void launch_kernel(Region region, cudaStream_t stream);

// As that, but `from` is one element in host memory, which is read at once.
void launch_fill(Region region, cudaStream_t stream);

// To every device behind a multicast address. Both sides and the size are aligned to 16 bytes.
void launch_broadcast(void* multicast, const void* from, std::size_t bytes, cudaStream_t stream);

}  // namespace torch_ops::copy
