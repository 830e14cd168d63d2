// What the host hands to the Hopper kernel.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "torch_ops/core/activation.h"
#include "torch_ops/core/dtype.h"
#include "torch_ops/core/sm90_geometry.h"

namespace torch_ops::sm90 {

// How a producer brings its operand. TMA is slow to fill rows that lie outside the matrix, so the
// ragged last tile has a map of its own, whose box ends with the matrix.
struct Operand {
  CUtensorMap map;
  CUtensorMap edge_map;

  [[nodiscard]] TORCH_OPS_HOST_DEVICE const CUtensorMap& map_for(bool is_edge) const {
    return is_edge ? edge_map : map;
  }
};

struct LayerMaps {
  Operand weight;
  CUtensorMap out[2];  // For the borrowed and the staged tokens of a slab.
};

// Weights that threads bring in place of TMA.
struct UnalignedWeights {
  std::int64_t row_bytes;
  const char* data[kMaxLayers];
  std::int64_t stride_bytes[kMaxLayers];
};

struct LayerOutput {
  const void* bias;
  void* data;
  std::int64_t stride;
};

struct EpilogueParams {
  const void* residual;
  std::int64_t residual_stride;
  Activation activation;
  bool fp32_out;
  bool aligned;  // The outputs and the residual can move 16 bytes at a time.
  bool tma_store;
  LayerOutput outputs[kMaxLayers];
};

// The part that a launcher can keep: a server meets thousands of shapes, and the maps are large.
// What every launch reads comes first, since each 64 bytes are a miss in the constant cache.
struct Settings {
  bool evict_weight_first;
  bool evict_x_first;
  int prefetch_boxes;      // Of the weight, to L2, while the previous kernel ends.
  int split_share;         // Token groups of a tile that each block of a split finishes.
  int weight_piece_bytes;  // 4 or 8 if threads bring the weights; 0 if TMA does.
  TileScheduler tiles;
  SharedLayout shared;
  EpilogueParams epilogue;
  UnalignedWeights unaligned_weights;
};

// The host always fills in kMaxLayers, and a kernel for fewer takes the start of that.
template <int kLayers>
struct Params : Settings {
  Operand x;
  LayerMaps layers[kLayers];
};
static_assert(sizeof(Params<kMaxLayers>) - sizeof(Params<1>) ==
              (kMaxLayers - 1) * sizeof(LayerMaps));

// The __global__ function of one row of kKernelConfigs. instance.cu is compiled once for each.
// Siblings have a function of their own, since they would cost a lone layer 0.1 to 0.4 us.
template <int kConfig>
const void* kernel_for(DType dtype, bool has_siblings);

}  // namespace torch_ops::sm90
