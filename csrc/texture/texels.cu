// Between linear memory and an array, and from one mipmap to the next. A thread has a texel.
#include <cuda_fp16.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/texture.h"

namespace torch_ops::texture {
namespace {

using Level = runtime::CudaArray::Level;

constexpr int kBlockWidth = 32;
constexpr int kBlockHeight = 8;

template <class Element>
struct Texel {
  Element channels[4];
};

template <int kBytes>
using Word =
    std::tuple_element_t<(kBytes > 1) + (kBytes > 2) + (kBytes > 4) + (kBytes > 8),
                         std::tuple<unsigned char, unsigned short, unsigned, uint2, uint4>>;

// Calls access(word), with a word of a texel's size. A surface's x counts bytes.
template <class Element, class Access>
__device__ __forceinline__ void with_word(const Level& level, Access access) {
  if (level.format.channels == 1) return access(Word<sizeof(Element)>{});
  if (level.format.channels == 2) return access(Word<2 * sizeof(Element)>{});
  access(Word<4 * sizeof(Element)>{});
}

template <class Element>
__device__ __forceinline__ Texel<Element> load(const Level& level, int3 at) {
  Texel<Element> texel{};
  with_word<Element>(level, [&](auto word) {
    if (level.extent.depth == 0) {
      surf2Dread(&word, level.surface, at.x * sizeof(word), at.y);
    } else {
      surf3Dread(&word, level.surface, at.x * sizeof(word), at.y, at.z);
    }
    memcpy(&texel, &word, sizeof(word));
  });
  return texel;
}

template <class Element>
__device__ __forceinline__ void store(const Level& level, int3 at, Texel<Element> texel) {
  with_word<Element>(level, [&](auto word) {
    memcpy(&word, &texel, sizeof(word));
    if (level.extent.depth == 0) return surf2Dwrite(word, level.surface, at.x * sizeof(word), at.y);
    surf3Dwrite(word, level.surface, at.x * sizeof(word), at.y, at.z);
  });
}

__device__ __forceinline__ bool find_own_texel(const Level& level, int3& at) {
  at = make_int3(blockIdx.x * kBlockWidth + threadIdx.x, blockIdx.y * kBlockHeight + threadIdx.y,
                 blockIdx.z);
  return at.x < level.extent.width && at.y < level.extent.height;
}

template <class Element>
__device__ __forceinline__ Element& element(const Planes& planes, int channel, int3 at) {
  return static_cast<Element*>(
      planes.data)[channel * planes.channel_stride + at.z * planes.z_stride +
                   at.y * planes.y_stride + at.x * planes.x_stride];
}

template <class Element>
__global__ void write_kernel(Level level, Planes from) {
  int3 at;
  if (!find_own_texel(level, at)) return;
  Texel<Element> texel{};
#pragma unroll
  for (int channel = 0; channel < 4; ++channel) {
    if (channel < from.channels) texel.channels[channel] = element<Element>(from, channel, at);
  }
  store(level, at, texel);
}

template <class Element>
__global__ void read_kernel(Level level, Planes to) {
  int3 at;
  if (!find_own_texel(level, at)) return;
  const Texel<Element> texel = load<Element>(level, at);
#pragma unroll
  for (int channel = 0; channel < 4; ++channel) {
    if (channel < to.channels) element<Element>(to, channel, at) = texel.channels[channel];
  }
}

// Along one axis, the texels of the larger level under one of the smaller: three if its side is
// odd.
struct Footprint {
  int begin;  // In units of which a large texel has `unit`, and a small one `length`.
  int length;
  int unit;

  __device__ Footprint(int position, int small_side, int large_side)
      : begin(position * max(large_side, 1)),
        length(max(large_side, 1)),
        unit(max(small_side, 1)) {}

  __device__ int first() const { return begin / unit; }
  __device__ int end() const { return ceil_div(begin + length, unit); }
  __device__ float weight(int texel) const {
    return static_cast<float>(min(begin + length, (texel + 1) * unit) - max(begin, texel * unit)) /
           length;
  }
};

template <class Element>
__global__ void shrink_kernel(Level small, Level large) {
  int3 at;
  if (!find_own_texel(small, at)) return;
  const Footprint xs(at.x, small.extent.width, large.extent.width);
  const Footprint ys(at.y, small.extent.height, large.extent.height);
  const Footprint zs(at.z, small.extent.depth, large.extent.depth);
  float sums[4] = {};
  for (int z = zs.first(); z < zs.end(); ++z) {
    for (int y = ys.first(); y < ys.end(); ++y) {
      for (int x = xs.first(); x < xs.end(); ++x) {
        const Texel<Element> texel = load<Element>(large, {x, y, z});
        const float weight = xs.weight(x) * ys.weight(y) * zs.weight(z);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += weight * static_cast<float>(texel.channels[i]);
      }
    }
  }
  Texel<Element> average;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    average.channels[i] = std::is_integral_v<Element> ? rintf(sums[i]) : sums[i];
  store(small, at, average);
}

// A copy needs only a type of the right size. Mipmaps average exactly these three types.
template <class Function>
void with_element(const Level& level, Function function) {
  if (level.format.channel_bytes == 1) return function(std::uint8_t{});
  if (level.format.channel_bytes == 2) return function(__half{});
  function(float{});
}

template <class Other>
void launch(void (*kernel)(Level, Other), const Level& level, const Other& other,
            cudaStream_t stream) {
  const dim3 grid(ceil_div(level.extent.width, kBlockWidth),
                  ceil_div(level.extent.height, kBlockHeight), std::max(level.extent.depth, 1));
  kernel<<<grid, dim3(kBlockWidth, kBlockHeight), 0, stream>>>(level, other);
  runtime::check(cudaGetLastError(), "launch a kernel on an array");
}

}  // namespace

void launch_write(const runtime::CudaArray& array, const Planes& from, cudaStream_t stream) {
  const runtime::DeviceScope scope(array.device());
  const std::vector<Level>& levels = array.levels();
  with_element(levels.front(), [&]<class Element>(Element) {
    launch(write_kernel<Element>, levels.front(), from, stream);
    for (std::size_t i = 1; i < levels.size(); ++i)
      launch(shrink_kernel<Element>, levels[i], levels[i - 1], stream);
  });
}

void launch_read(const runtime::CudaArray& array, int level, const Planes& to,
                 cudaStream_t stream) {
  const runtime::DeviceScope scope(array.device());
  with_element(array.levels().at(level), [&]<class Element>(Element) {
    launch(read_kernel<Element>, array.levels()[level], to, stream);
  });
}

}  // namespace torch_ops::texture
