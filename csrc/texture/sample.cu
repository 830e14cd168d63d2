// grid_sample on the texture units. A block takes a box of samples and not a run of them, so that
// the texels which it reads lie close together however the grid is rotated.
#include <algorithm>
#include <limits>

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/texture.h"

namespace torch_ops::texture {
namespace {

constexpr int kThreads = 256;
constexpr int kBoxBits = 10;
constexpr int kThreadSamples = (1 << kBoxBits) / kThreads;

// The box's sides are powers of two. Arrays go x, y, z.
struct Boxes {
  int side_bits[3];
  unsigned counts[3];

  explicit Boxes(const Sampling& sampling) : side_bits{} {
    const std::int64_t sides[] = {sampling.width, sampling.height, sampling.depth};
    int left = kBoxBits;
    const auto widen = [&](int axis) {
      if (left > 0 && sides[axis] > 1 << side_bits[axis]) ++side_bits[axis], --left;
    };
    for (int i = 0; i < 5; ++i) widen(0);  // A warp's loads and stores are then coalesced.
    for (int i = 0; i < kBoxBits; ++i) widen(1), widen(2);
    side_bits[0] += left;
    std::int64_t blocks = 1;
    for (int axis = 0; axis < 3; ++axis) {
      const std::int64_t count = ceil_div(sides[axis], 1 << side_bits[axis]);
      counts[axis] = count;
      blocks *= count;
    }
    require(blocks <= std::numeric_limits<int>::max(), "the grid has too many samples");
  }
};

// From grid_sample's coordinate along one axis to the texture's.
struct Axis {
  float side;
  float inverse_side;
  float span;  // The texels from -1 to 1.

  Axis() = default;
  Axis(int texels, bool align_corners)
      : side(texels), inverse_side(1.0F / texels), span(texels - align_corners) {}

  // It folds far coordinates back, since the hardware's fixed point cannot hold them. Its own
  // mirror and rounding also differ from PyTorch's, at aligned corners and at ties.
  __device__ __forceinline__ float normalised(float coordinate, cudaTextureAddressMode addressing,
                                              bool is_nearest) const {
    const float low = 0.5F * (side - span - 1);  // Where -1 is, with texel centres at integers.
    float texel = (coordinate + 1) * 0.5F * span;
    if (addressing == cudaAddressModeMirror) {
      texel = span == 0 ? 0 : fabsf(texel - 2 * span * rintf(texel / (2 * span)));
    }
    texel += low;
    if (addressing == cudaAddressModeWrap) texel -= side * floorf(texel * inverse_side);
    texel = fminf(fmaxf(texel, -side - 1), 2 * side);  // NaN too ends up outside.
    return ((is_nearest ? rintf(texel) : texel) + 0.5F) * inverse_side;
  }
};

struct Params {
  Sampling sampling;
  Boxes boxes;
  Axis axes[3];
  cudaTextureObject_t texture;
  cudaTextureAddressMode addressing;
  bool is_nearest;
  float level;
};

template <int kDims>
struct Point {
  float at[kDims];

  __device__ __forceinline__ float squared_length() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kDims; ++i) sum += at[i] * at[i];
    return sum;
  }
};

template <int kDims>
__device__ __forceinline__ Point<kDims> point_at(const Params& params, std::int64_t index) {
  return reinterpret_cast<const Point<kDims>*>(params.sampling.grid)[index];
}

// In texels, to the nearer of two neighbours: the other one may lie across a seam of the grid.
template <int kDims>
__device__ __forceinline__ Point<kDims> step_to_neighbour(const Params& params, std::int64_t index,
                                                          std::int64_t stride,
                                                          std::int64_t position,
                                                          std::int64_t side) {
  const Point<kDims> here = point_at<kDims>(params, index);
  Point<kDims> before = point_at<kDims>(params, position > 0 ? index - stride : index);
  Point<kDims> after = point_at<kDims>(params, position + 1 < side ? index + stride : index);
#pragma unroll
  for (int i = 0; i < kDims; ++i) {
    before.at[i] = (here.at[i] - before.at[i]) * 0.5F * params.axes[i].span;
    after.at[i] = (after.at[i] - here.at[i]) * 0.5F * params.axes[i].span;
  }
  const bool takes_before = position + 1 == side ||
                            (position > 0 && !(after.squared_length() <= before.squared_length()));
  const Point<kDims> step = takes_before ? before : after;
  return isfinite(step.squared_length()) ? step : Point<kDims>{};
}

template <class Value, int kDims, bool kChoosesLevel>
__device__ __forceinline__ Value fetch(const Params& params, Point<kDims> point, std::int64_t index,
                                       const std::int64_t (&position)[3]) {
#pragma unroll
  for (int i = 0; i < kDims; ++i)
    point.at[i] = params.axes[i].normalised(point.at[i], params.addressing, params.is_nearest);
  float level = params.level;
  if constexpr (kChoosesLevel) {
    const Sampling& of = params.sampling;
    const auto along_x = step_to_neighbour<kDims>(params, index, 1, position[0], of.width);
    const auto along_y = step_to_neighbour<kDims>(params, index, of.width, position[1], of.height);
    if constexpr (kDims == 2) {
      const auto gradient = [&](Point<2> step) {
        return float2{step.at[0] * params.axes[0].inverse_side,
                      step.at[1] * params.axes[1].inverse_side};
      };
      return tex2DGrad<Value>(params.texture, point.at[0], point.at[1], gradient(along_x),
                              gradient(along_y));
    } else {
      const auto along_z =
          step_to_neighbour<kDims>(params, index, of.width * of.height, position[2], of.depth);
      level = 0.5F * __log2f(fmaxf(fmaxf(along_x.squared_length(), along_y.squared_length()),
                                   fmaxf(along_z.squared_length(), 1)));
    }
  }
  if constexpr (kDims == 2) {
    return tex2DLod<Value>(params.texture, point.at[0], point.at[1], level);
  } else {
    return tex3DLod<Value>(params.texture, point.at[0], point.at[1], point.at[2], level);
  }
}

__device__ __forceinline__ void store(const Sampling& sampling, std::int64_t index, float value) {
  __stcs(sampling.out + index, value);
}

__device__ __forceinline__ void store(const Sampling& sampling, std::int64_t index, float4 value) {
  const std::int64_t plane = sampling.depth * sampling.height * sampling.width;
  store(sampling, index, value.x);
  store(sampling, index + plane, value.y);
  if (sampling.channels > 2) store(sampling, index + 2 * plane, value.z);
  if (sampling.channels > 3) store(sampling, index + 3 * plane, value.w);
}

template <class Value, int kDims, bool kChoosesLevel>
__global__ __launch_bounds__(kThreads) void sample_kernel(const __grid_constant__ Params params) {
  const Sampling& sampling = params.sampling;
  const Boxes& boxes = params.boxes;
  const std::int64_t sides[] = {sampling.width, sampling.height, sampling.depth};
  const unsigned box[] = {blockIdx.x % boxes.counts[0],
                          blockIdx.x / boxes.counts[0] % boxes.counts[1],
                          blockIdx.x / boxes.counts[0] / boxes.counts[1]};
  // Beyond the grid's end a thread repeats the last sample, so that all its loads go out together.
  std::int64_t positions[kThreadSamples][3];
  std::int64_t indices[kThreadSamples];
  Point<kDims> points[kThreadSamples];
#pragma unroll
  for (int i = 0; i < kThreadSamples; ++i) {
    unsigned within = i * kThreads + threadIdx.x;
#pragma unroll
    for (int axis = 0; axis < 3; within >>= boxes.side_bits[axis++]) {
      const int bits = boxes.side_bits[axis];
      positions[i][axis] =
          min(std::int64_t{box[axis]} << bits | (within & ((1 << bits) - 1)), sides[axis] - 1);
    }
    indices[i] =
        (positions[i][2] * sampling.height + positions[i][1]) * sampling.width + positions[i][0];
    points[i] = point_at<kDims>(params, indices[i]);
  }
  Value values[kThreadSamples];
#pragma unroll
  for (int i = 0; i < kThreadSamples; ++i)
    values[i] = fetch<Value, kDims, kChoosesLevel>(params, points[i], indices[i], positions[i]);
#pragma unroll
  for (int i = 0; i < kThreadSamples; ++i) store(sampling, indices[i], values[i]);
}

template <int kDims>
auto kernel_for(int channels, bool chooses_level) {
  if (chooses_level)
    return channels == 1 ? sample_kernel<float, kDims, true> : sample_kernel<float4, kDims, true>;
  return channels == 1 ? sample_kernel<float, kDims, false> : sample_kernel<float4, kDims, false>;
}

}  // namespace

void launch_sample(const runtime::TextureObject& texture, const Sampling& sampling,
                   cudaStream_t stream) {
  if (sampling.depth * sampling.height * sampling.width == 0) return;
  const runtime::DeviceScope scope(texture.array().device());
  const runtime::Extent& extent = texture.array().levels().front().extent;
  const bool aligned = sampling.align_corners;
  const Params params{
      sampling,
      Boxes(sampling),
      {{extent.width, aligned}, {extent.height, aligned}, {std::max(extent.depth, 1), aligned}},
      texture.handle(),
      texture.descriptor().addressMode[0],
      texture.descriptor().filterMode == cudaFilterModePoint,
      sampling.level.value_or(0)};
  const bool chooses_level = !sampling.level && texture.array().levels().size() > 1;
  const auto kernel = extent.depth == 0 ? kernel_for<2>(sampling.channels, chooses_level)
                                        : kernel_for<3>(sampling.channels, chooses_level);
  const unsigned* counts = params.boxes.counts;
  kernel<<<counts[0] * counts[1] * counts[2], kThreads, 0, stream>>>(params);
  runtime::check(cudaGetLastError(), "launch the sampling");
}

}  // namespace torch_ops::texture
