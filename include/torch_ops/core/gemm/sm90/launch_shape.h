// What an Sm90Plan comes to on a given problem and device: the kernel, its grid and its memory.
#pragma once

#include <cstdint>

#include "torch_ops/core/device_description.h"
#include "torch_ops/core/gemm/linear_group.h"
#include "torch_ops/core/gemm/plan.h"
#include "torch_ops/core/gemm/sm90/kernel_table.h"
#include "torch_ops/core/gemm/sm90/storage_layout.h"
#include "torch_ops/core/gemm/sm90/tile_grid.h"

namespace torch_ops::sm90 {

struct LaunchShape {
  int kernel;  // A row of kKernels.
  int clusters;
  TileGrid grid;
  LayerBoundaries layers;
  StorageLayout storage;
  // What one feature's weights for one k-tile take in global memory, on average.
  double feature_bytes;
  // If TMA cannot address a weight, copier warps bring all weights, in pieces of this size. Where
  // they cannot either, that weight is first copied to the workspace, as is such an x.
  int weight_piece_bytes;
  std::int64_t repacked_weight_bytes;
  std::int64_t repacked_x_bytes;
  // One TMA copy brings a whole stage of x, since a narrow k-tile of 4-bit codes is multiplied
  // faster than a warp can issue a copy for it.
  bool loads_x_by_stage = false;
  WeightFormat format{};
  // What the epilogue does beside storing.
  bool activates = false;
  bool adds_residual = false;
  bool has_aligned_outputs = true;  // They and a residual can move 16 bytes at a time.
};

Operands operands_of(const LinearGroup& group);

// Whether all weights lie as [K, N], in rows that TMA can address.
bool can_read_transposed(const LinearGroup& group);

// What a tile's sides are multiples of, if it is to read the operands in place.
Extent tile_unit(const LinearGroup& group);

// Into how many segments batch invariance cuts this layer's K, or 1.
int segments_of(const LinearProblem& layer);

// The most tokens in a tile of any kernel that takes these layers, or 0 if none does.
int widest_tile_tokens(const LinearGroup& group);

// Why no Sm90Plan can run this type, or this problem; else null.
const char* obstacle(DType dtype, const DeviceDescription& device);
const char* obstacle(const LinearGroup& group, const DeviceDescription& device);

// Why this plan cannot run the problem. If it can, returns null and fills in `shape`.
const char* lay_out(const LinearGroup& group, const DeviceDescription& device, const Sm90Plan& plan,
                    LaunchShape& shape);

// In elements, of an operand that is copied to the workspace.
std::int64_t repacked_stride(const LinearProblem& problem);

}  // namespace torch_ops::sm90
