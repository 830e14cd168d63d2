// Tensors in the kernel library's terms. No views are made: each would cost a microsecond.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <limits>
#include <optional>

#include "torch_ops/core/gemm/linear_problem.h"

namespace torch_ops::ops {

inline DType to_dtype(at::ScalarType dtype) {
  if (dtype == at::kHalf) return DType::kFloat16;
  if (dtype == at::kBFloat16) return DType::kBFloat16;
  if (dtype == at::kFloat) return DType::kFloat32;
  TORCH_CHECK(dtype == at::kDouble, "torch_ops has no kernels for ", dtype);
  return DType::kFloat64;
}

enum class Transposed : bool { kRefused, kAllowed };

// The tensor as a matrix, with its leading dimensions as the rows, if its strides allow that.
inline std::optional<MatrixLayout> matrix_layout(const at::Tensor& tensor, Transposed transposed) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  const std::int64_t columns = sizes.back();
  const auto layout = [&](std::int64_t stride, bool is_transposed) {
    return MatrixLayout::of(tensor.const_data_ptr(), stride, to_dtype(tensor.scalar_type()),
                            is_transposed);
  };
  if (tensor.is_contiguous()) return layout(columns, false);

  std::int64_t rows = 1;
  std::int64_t row_stride = columns;
  for (std::int64_t dim = tensor.dim() - 2; dim >= 0; --dim) {
    if (sizes[dim] == 1) continue;
    if (rows == 1) row_stride = strides[dim];
    if (strides[dim] != row_stride * rows) return std::nullopt;
    rows *= sizes[dim];
  }
  const std::int64_t column_stride = columns == 1 ? 1 : strides.back();
  // cuBLAS takes 32-bit strides.
  if (std::max(row_stride, column_stride) >= std::numeric_limits<int>::max()) return std::nullopt;
  if (column_stride == 1 && row_stride >= columns) return layout(row_stride, false);
  if (transposed == Transposed::kAllowed && row_stride == 1 && column_stride >= rows) {
    return layout(column_stride, true);
  }
  return std::nullopt;
}

inline bool is_aligned_and_contiguous(const at::Tensor& tensor) {
  return tensor.is_contiguous() &&
         reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

inline at::Tensor aligned_and_contiguous(const at::Tensor& tensor) {
  return is_aligned_and_contiguous(tensor) ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// Compares address ranges, so it also works for two storages over one allocation.
inline bool may_overlap(const at::Tensor& a, const at::Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const auto begin = [](const at::Tensor& tensor) {
    return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
  };
  const auto end = [&](const at::Tensor& tensor) {
    std::int64_t last = 0;
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      last += (tensor.size(dim) - 1) * tensor.stride(dim);
    }
    return begin(tensor) + (last + 1) * tensor.element_size();
  };
  return begin(a) < end(b) && begin(b) < end(a);
}

// Whether they overlap without being the same view. An element-wise kernel can work in place only
// on the same view.
inline bool overlaps_partly(const at::Tensor& input, const at::Tensor& out) {
  const bool is_same = input.const_data_ptr() == out.const_data_ptr() &&
                       input.sizes() == out.sizes() && input.strides() == out.strides();
  return !is_same && may_overlap(input, out);
}

}  // namespace torch_ops::ops
