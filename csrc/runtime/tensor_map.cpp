#include "torch_ops/runtime/tensor_map.h"

#include <array>

#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/runtime/driver.h"

namespace torch_ops::runtime {

namespace {

// The innermost dimension comes first, and has no stride.
template <std::size_t kRank>
CUtensorMap encode(const void* data, CUtensorMapDataType element, CUtensorMapSwizzle swizzle,
                   const std::array<TmaDimension, kRank>& dimensions) {
  std::array<cuuint64_t, kRank> extent{};
  std::array<cuuint64_t, kRank> stride_bytes{};
  std::array<cuuint32_t, kRank> box{};
  std::array<cuuint32_t, kRank> every_element{};
  for (std::size_t i = 0; i < kRank; ++i) {
    extent[i] = dimensions[i].extent;
    stride_bytes[i] = dimensions[i].stride_bytes;
    box[i] = dimensions[i].box;
    every_element[i] = 1;
  }
  CUtensorMap map;
  check(driver().tensor_map_encode_tiled(
            &map, element, kRank, const_cast<void*>(data), extent.data(), &stride_bytes[1],
            box.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a matrix to TMA");
  return map;
}

}  // namespace

CUtensorMap tensor_map(const TmaMatrix& matrix, const TmaBox& box) {
  if (matrix.matrices > 0) {
    return encode<3>(matrix.data, matrix.element, box.swizzle,
                     {{{matrix.columns, box.columns},
                       {matrix.rows, box.rows, matrix.stride_bytes},
                       {matrix.matrices, 1, matrix.matrix_stride_bytes}}});
  }
  return encode<2>(matrix.data, matrix.element, box.swizzle,
                   {{{matrix.columns, box.columns}, {matrix.rows, box.rows, matrix.stride_bytes}}});
}

CUtensorMap tensor_map(const TmaMatrix& matrix, const TmaBox& box, int boxes, int box_row_bytes) {
  return encode<3>(matrix.data, matrix.element, box.swizzle,
                   {{{box.columns, box.columns},
                     {matrix.rows, box.rows, matrix.stride_bytes},
                     {matrix.columns / box.columns, boxes, box_row_bytes}}});
}

CUtensorMap tensor_map(const void* data, const std::array<TmaDimension, 3>& dimensions) {
  return encode(data, CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE, dimensions);
}

CUtensorMap stacked_tensor_map(const void* data, const std::array<TmaDimension, 3>& dimensions,
                               TmaDimension stack) {
  return encode<4>(data, CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE,
                   {dimensions[0], dimensions[1], dimensions[2], stack});
}

CUtensorMap tensor_map(const void* data, const std::array<TmaDimension, 5>& dimensions,
                       CUtensorMapSwizzle swizzle) {
  return encode(data, CU_TENSOR_MAP_DATA_TYPE_UINT16, swizzle, dimensions);
}

}  // namespace torch_ops::runtime
