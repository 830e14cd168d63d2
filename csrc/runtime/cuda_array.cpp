#include "torch_ops/runtime/cuda_array.h"

#include <algorithm>
#include <bit>

#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops::runtime {
namespace {

constexpr int kMaxAnisotropy = 16;

void check_side(const char* name, int side, cudaDeviceAttr limit) {
  const int most = device_attribute(limit);
  require(side >= 1 && side <= most, "expected a ", name, " from 1 to ", most, ", got ", side);
}

void check_extent(const Extent& extent) {
  const bool is_volume = extent.depth != 0;
  check_side("width", extent.width,
             is_volume ? cudaDevAttrMaxTexture3DWidth : cudaDevAttrMaxTexture2DMipmappedWidth);
  check_side("height", extent.height,
             is_volume ? cudaDevAttrMaxTexture3DHeight : cudaDevAttrMaxTexture2DMipmappedHeight);
  if (is_volume) check_side("depth", extent.depth, cudaDevAttrMaxTexture3DDepth);
}

CudaArray::Level describe(cudaArray_t level) {
  cudaChannelFormatDesc bits{};
  cudaExtent sides{};
  check(cudaArrayGetInfo(&bits, &sides, nullptr, level), "describe an array");
  return {{bits.f, bits.x / 8, (bits.x + bits.y + bits.z + bits.w) / bits.x},
          {static_cast<int>(sides.width), static_cast<int>(sides.height),
           static_cast<int>(sides.depth)},
          0};
}

template <class Handle>
void destroy_later(Undo& undo, int device, cudaError_t (*destroy)(Handle), Handle handle) {
  undo.add([=] { clean_up_on(device, [=] { return destroy(handle); }); });
}

}  // namespace

CudaArray::CudaArray(int device, TexelFormat format, Extent extent, bool has_mipmaps)
    : device_(device) {
  const DeviceScope scope(device);
  check_extent(extent);
  const auto bits = [&](int channel) {
    return channel < format.channels ? 8 * format.channel_bytes : 0;
  };
  const cudaChannelFormatDesc channels{bits(0), bits(1), bits(2), bits(3), format.kind};
  const unsigned longest = std::max({extent.width, extent.height, extent.depth});
  const unsigned count = has_mipmaps ? std::bit_width(longest) : 1;
  const cudaExtent sides{static_cast<std::size_t>(extent.width),
                         static_cast<std::size_t>(extent.height),
                         static_cast<std::size_t>(extent.depth)};
  check(cudaMallocMipmappedArray(&handle_, &channels, sides, count, cudaArraySurfaceLoadStore),
        "allocate an array");
  destroy_later(undo_, device, cudaFreeMipmappedArray, handle_);

  for (unsigned index = 0; index < count; ++index) {
    cudaResourceDesc resource{};
    resource.resType = cudaResourceTypeArray;
    check(cudaGetMipmappedArrayLevel(&resource.res.array.array, handle_, index), "find a mipmap");
    Level& level = levels_.emplace_back(describe(resource.res.array.array));
    check(cudaCreateSurfaceObject(&level.surface, &resource), "create a surface");
    destroy_later(undo_, device, cudaDestroySurfaceObject, level.surface);
  }
}

TextureObject::TextureObject(const CudaArray& array, cudaTextureFilterMode filter,
                             cudaTextureAddressMode addressing)
    : array_(array) {
  const DeviceScope scope(array.device());
  const CudaArray::Level& top = array.levels().front();
  cudaResourceDesc resource{};
  resource.resType = cudaResourceTypeMipmappedArray;
  resource.res.mipmap.mipmap = array.handle();
  cudaTextureDesc wanted{};
  std::ranges::fill(wanted.addressMode, addressing);
  wanted.filterMode = wanted.mipmapFilterMode = filter;
  wanted.readMode = top.format.kind == cudaChannelFormatKindFloat ? cudaReadModeElementType
                                                                  : cudaReadModeNormalizedFloat;
  wanted.normalizedCoords = 1;
  wanted.maxMipmapLevelClamp = static_cast<float>(array.levels().size() - 1);
  wanted.disableTrilinearOptimization = 1;
  const bool is_anisotropic =
      array.levels().size() > 1 && top.extent.depth == 0 && filter == cudaFilterModeLinear;
  wanted.maxAnisotropy = is_anisotropic ? kMaxAnisotropy : 1;
  check(cudaCreateTextureObject(&handle_, &resource, &wanted, nullptr), "create a texture");
  destroy_later(undo_, array.device(), cudaDestroyTextureObject, handle_);
  check(cudaGetTextureObjectTextureDesc(&descriptor_, handle_), "describe a texture");
}

}  // namespace torch_ops::runtime
