// Filling, reading and sampling arrays, without PyTorch. Nothing here synchronises.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "torch_ops/runtime/cuda_array.h"

namespace torch_ops::texture {

// Linear memory of a level's extent and element type. It may have fewer channels than the array.
struct Planes {
  void* data;
  int channels;
  std::int64_t channel_stride;  // In elements, as are the next.
  std::int64_t z_stride;
  std::int64_t y_stride;
  std::int64_t x_stride;
};

// Fills level 0, and each mipmap with the area average of the level above.
void launch_write(const runtime::CudaArray& array, const Planes& from, cudaStream_t stream);

void launch_read(const runtime::CudaArray& array, int level, const Planes& to, cudaStream_t stream);

struct Sampling {
  const float* grid;  // [depth, height, width, 2 or 3]: x first, from -1 to 1, as in grid_sample.
  float* out;         // [channels, depth, height, width]
  int channels;
  std::int64_t depth;
  std::int64_t height;
  std::int64_t width;
  bool align_corners;
  std::optional<float> level;  // Else the distances between neighbouring samples choose it.
};

void launch_sample(const runtime::TextureObject& texture, const Sampling& sampling,
                   cudaStream_t stream);

}  // namespace torch_ops::texture
