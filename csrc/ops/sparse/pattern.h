// A matrix's pattern as a tensor: making it, and reading it back.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

#include "torch_ops/core/sparse/pattern.h"

namespace torch_ops::ops::sparse {

using at::Tensor;
// So that `sparse::` also finds the kernel library's names from in here.
using namespace torch_ops::sparse;

// Raises unless the tensor can be the pattern of that shape. It must come from analyse_csr.
sparse::Pattern view_pattern(const char* op, const Tensor& pattern, const sparse::Shape& shape);

// Returns the pattern, and its traits. It raises for bad indices, and synchronises. The sides are
// from 0 to kMaxSide.
std::pair<Tensor, std::int64_t> analyse_csr(const Tensor& crow_indices, const Tensor& col_indices,
                                            std::int64_t rows, std::int64_t columns,
                                            int value_bytes);

// Each entry's row and column, in int32.
std::pair<Tensor, Tensor> decode_pattern(const Tensor& pattern, std::int64_t rows,
                                         std::int64_t columns, std::int64_t entries);

}  // namespace torch_ops::ops::sparse
