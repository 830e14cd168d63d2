// One launch on the host. Each part of the kernel reads it to fill in its own arguments.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

#include "torch_ops/core/gemm/linear_pointers.h"
#include "torch_ops/core/gemm/sm90/launch_shape.h"
#include "torch_ops/runtime/handover.h"
#include "torch_ops/runtime/tensor_map.h"

namespace torch_ops::sm90 {

// TMA is slow to fill rows that lie outside the matrix, so the last tile, if it is shorter, has a
// map of its own, whose box ends with the matrix.
struct OperandMaps {
  CUtensorMap full;
  CUtensorMap edge;

  // `tiled_rows` is the extent that is cut into tiles: all of the matrix's rows, or half of them if
  // it holds both gate and up.
  static OperandMaps of(const runtime::TmaMatrix& matrix, runtime::TmaBox tile,
                        std::int64_t tiled_rows);

  [[nodiscard]] TORCH_OPS_HOST_DEVICE const CUtensorMap& choose(bool is_edge) const {
    return is_edge ? edge : full;
  }
};

struct Launch {
  const LinearGroup& group;
  const DeviceDescription& device;
  const LaunchShape& shape;
  std::span<const LinearPointers> pointers;  // For each layer of the group.
  char* free_workspace;
  cudaStream_t stream;
  runtime::Handover handover;  // From the previous kernel.

  // A 16-bit [rows, K] matrix. If TMA cannot address it, it is first copied to the workspace.
  runtime::TmaMatrix dense_operand(const void* data, const MatrixLayout& layout, std::int64_t rows);
  // A weight with its third dimension, if the product is grouped.
  [[nodiscard]] runtime::TmaMatrix stacked(runtime::TmaMatrix weight) const;
  // x as TMA reads it. With quantize_x, this first launches the kernel that writes a QuantizedX at
  // `free_workspace`.
  runtime::TmaMatrix x_operand();
  OperandMaps map_x(std::size_t term);

  // Whether no later tile needs the operand. It should then not push the rest out of L2.
  [[nodiscard]] bool evicts_weight_first() const;
  [[nodiscard]] bool evicts_x_first() const;
  // How much of its first weights a block prefetches to L2 while the previous kernel ends.
  [[nodiscard]] int prefetched_k_tiles() const;
  // A block with packed weights lets the next kernel start when it has this much left to load,
  // rounded down to whole stages.
  [[nodiscard]] int lead_k_tiles() const;

  void run(const void* kernel, void* params) const;
};

}  // namespace torch_ops::sm90
