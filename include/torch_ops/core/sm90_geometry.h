// What an Sm90Plan comes to on a given problem and device: the grid and the shared memory.
#pragma once

#include <cstdint>

#include "torch_ops/core/device_description.h"
#include "torch_ops/core/linear_group.h"
#include "torch_ops/core/plan.h"
#include "torch_ops/core/tile_scheduler.h"

namespace torch_ops::sm90 {

//   | stage 0 | stage 1 | ... | inbox or staging | barriers |    stage = | weight box | x box | ...
//
// A gated layer's weight box is the gate's rows followed by its partner's.
//
// A block with a single tile is done with the ring before it stores, so it stages its output over
// the ring. Otherwise the ring is refilling by then, and the output goes behind it. What does not
// fit there goes into the slot read last, which the consumers keep a little longer for that.
struct SharedLayout {
  int stages;
  int stage_boxes;
  int stage_bytes;
  int x_offset;  // Within a pair of boxes.
  int box_pair_bytes;
  int inbox_offset;     // For split-K's partial sums; 0 if they too lie over the ring.
  int staging_offset;   // 0 if it lies over the ring.
  int staging_tokens;   // What it holds of each slab.
  int borrowed_tokens;  // The tokens before those, which go into the kept slot.
  int barrier_offset;
  int total_bytes;
};

struct Geometry {
  int config;  // Index into kKernelConfigs.
  int clusters;
  TileScheduler tiles;
  SharedLayout shared;
  // If TMA cannot address a weight, threads bring all of them, in pieces of this size. Or else that
  // one is, like such an x, first copied to the workspace.
  int weight_piece_bytes;
  std::int64_t repacked_weight_bytes;
  std::int64_t repacked_x_bytes;
};

// Why no Sm90Plan can run this type, or this problem; else null.
const char* obstacle(DType dtype, const DeviceDescription& device);
const char* obstacle(const LinearGroup& group, const DeviceDescription& device);

// Why this plan cannot, or null, in which case `geometry` is filled in.
const char* lay_out(const LinearGroup& group, const DeviceDescription& device, const Sm90Plan& plan,
                    Geometry& geometry);

// The same for a lone layer, which may then be written in braces.
inline const char* obstacle(const LinearProblem& layer, const DeviceDescription& device) {
  return obstacle(LinearGroup(layer), device);
}
inline const char* lay_out(const LinearProblem& layer, const DeviceDescription& device,
                           const Sm90Plan& plan, Geometry& geometry) {
  return lay_out(LinearGroup(layer), device, plan, geometry);
}

std::int64_t repacked_stride(const LinearProblem& problem);

}  // namespace torch_ops::sm90
