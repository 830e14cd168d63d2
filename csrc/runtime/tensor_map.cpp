#include "torch_ops/runtime/tensor_map.h"

#include <array>

#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/runtime/driver.h"

namespace torch_ops::runtime {

CUtensorMap tensor_map(const TmaMatrix& matrix, const TmaBox& box) {
  const std::array extent{static_cast<cuuint64_t>(matrix.columns),
                          static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t stride_bytes = matrix.stride_bytes;
  const std::array box_extent{static_cast<cuuint32_t>(box.columns),
                              static_cast<cuuint32_t>(box.rows)};
  const std::array<cuuint32_t, 2> every_element{1, 1};
  CUtensorMap map;
  check(driver().tensor_map_encode_tiled(
            &map, matrix.element, 2, const_cast<void*>(matrix.data), extent.data(), &stride_bytes,
            box_extent.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, box.swizzle,
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a matrix to TMA");
  return map;
}

CUtensorMap tensor_map(const void* data, const std::array<TmaDimension, 3>& dimensions) {
  std::array<cuuint64_t, 3> extent{};
  std::array<cuuint64_t, 3> stride_bytes{};
  std::array<cuuint32_t, 3> box{};
  for (std::size_t i = 0; i < dimensions.size(); ++i) {
    extent[i] = dimensions[i].extent;
    stride_bytes[i] = dimensions[i].stride_bytes;
    box[i] = dimensions[i].box;
  }
  const std::array<cuuint32_t, 3> every_element{1, 1, 1};
  CUtensorMap map;
  check(driver().tensor_map_encode_tiled(
            &map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 3, const_cast<void*>(data), extent.data(),
            &stride_bytes[1], box.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe an array to TMA");
  return map;
}

}  // namespace torch_ops::runtime
