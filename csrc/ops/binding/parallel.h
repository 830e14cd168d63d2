// Runs a loop on PyTorch's own threads. at::parallel_for would be serial here: it is inline, and
// the glue is compiled without OpenMP.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

namespace torch_ops::ops {

// Calls visit(begin, end) for ranges that cover [0, count), on several threads if that is more
// than `grain`.
void for_each_range_in_parallel(std::int64_t count, std::int64_t grain, auto visit) {
  if (count <= grain) return visit(std::int64_t{0}, count);
  // TensorIterator's parallel loop is compiled into PyTorch. It runs over a dummy tensor with a
  // byte for each index, so a chunk's offset in that tensor is its first index.
  const at::Tensor places = at::empty({count}, at::kByte);
  const auto* first = static_cast<const char*>(places.const_data_ptr());
  at::TensorIterator::borrowing_nullary_op(places).for_each(
      [&](char** data, const std::int64_t* /*strides*/, std::int64_t size) {
        visit(data[0] - first, data[0] - first + size);
      },
      std::max<std::int64_t>(grain, 1));
}

}  // namespace torch_ops::ops
