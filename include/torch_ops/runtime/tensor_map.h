// Describes a matrix to TMA.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace torch_ops::runtime {

// `data` and `stride_bytes` must be multiples of 16.
struct TmaMatrix {
  const void* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t stride_bytes;
  CUtensorMapDataType element = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  // A stack of such matrices has a third coordinate.
  std::int64_t matrices = 0;
  std::int64_t matrix_stride_bytes = 0;
};

// What one copy moves. Elements outside the matrix load as zero and are not stored.
struct TmaBox {
  int rows;
  int columns;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
};

CUtensorMap tensor_map(const TmaMatrix& matrix, const TmaBox& box);

// One copy moves several boxes that lie side by side, and they arrive one after the other. The
// coordinates are (0, row, box), and the matrix must be a whole number of boxes wide.
CUtensorMap tensor_map(const TmaMatrix& matrix, const TmaBox& box, int boxes, int box_row_bytes);

// One dimension of an array, and how much of it one copy moves.
struct TmaDimension {
  std::int64_t extent;
  int box;
  std::int64_t stride_bytes = 8;  // A multiple of 16. The first dimension's is not used.
};

// Of 8-byte words. The innermost dimension comes first. Boxes arrive dense and unswizzled.
CUtensorMap tensor_map(const void* data, const std::array<TmaDimension, 3>& dimensions);
CUtensorMap stacked_tensor_map(const void* data, const std::array<TmaDimension, 3>& dimensions,
                               TmaDimension stack);

// The same for swizzled boxes of a batch of 16-bit tensors.
CUtensorMap tensor_map(const void* data, const std::array<TmaDimension, 5>& dimensions,
                       CUtensorMapSwizzle swizzle);

}  // namespace torch_ops::runtime
