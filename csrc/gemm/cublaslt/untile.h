#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace torch_ops {

// Copies some strips of 8-bit codes into a row-major matrix, with rows of `k_tiles` k-tiles. Within
// each k-tile the columns keep their packed order, which a quantized x has too.
void launch_untile(const void* strips, std::int64_t strip_count, std::int64_t k_tiles, void* matrix,
                   cudaStream_t stream);

}  // namespace torch_ops
