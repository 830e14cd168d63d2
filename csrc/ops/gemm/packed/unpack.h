// A packed weight's values as dense tensors, on the CPU or a GPU.
#pragma once

#include "ops/gemm/packed/format.h"
#include "torch_ops/core/gemm/packed_values.h"

namespace torch_ops::ops::linear {

class Unpacker {
 public:
  // For a checked weight. packed::Unpacking says what relative values are.
  Unpacker(const Tensor& weight, at::IntArrayRef format, at::ScalarType dtype, bool is_relative);

  // With rows that begin on 16-byte boundaries, as the fast products need them.
  [[nodiscard]] Tensor values(packed::Range rows, packed::Range columns) const;
  void write_values(packed::Range rows, packed::Range columns, const Tensor& out) const;

  // What each row's values still have to be multiplied by, in float32. Undefined stands for ones.
  [[nodiscard]] const Tensor& row_factors() const { return row_factors_; }

 private:
  Tensor bytes_;
  packed::Layout layout_;
  at::ScalarType dtype_;
  Tensor row_factors_;
};

}  // namespace torch_ops::ops::linear
