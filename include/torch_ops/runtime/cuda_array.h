// An image or a volume in the layout of the texture units, and the objects that kernels reach it
// by.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

#include "torch_ops/runtime/undo.h"

namespace torch_ops::runtime {

struct TexelFormat {
  cudaChannelFormatKind kind;
  int channel_bytes;  // 1, 2 or 4, like the channels.
  int channels;
};

struct Extent {
  int width;
  int height;
  int depth;  // 0 for an image.
};

class CudaArray {
 public:
  // Mipmaps go down to one texel. The content is undefined.
  CudaArray(int device, TexelFormat format, Extent extent, bool has_mipmaps);

  struct Level {
    TexelFormat format;  // These two as the driver reports them.
    Extent extent;
    cudaSurfaceObject_t surface;
  };

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] cudaMipmappedArray_t handle() const { return handle_; }
  [[nodiscard]] const std::vector<Level>& levels() const { return levels_; }

 private:
  int device_;
  cudaMipmappedArray_t handle_ = nullptr;
  std::vector<Level> levels_;
  Undo undo_;
};

// It takes normalised coordinates and gives floats, for bytes from 0 to 1. The array outlives it.
class TextureObject {
 public:
  TextureObject(const CudaArray& array, cudaTextureFilterMode filter,
                cudaTextureAddressMode addressing);

  [[nodiscard]] const CudaArray& array() const { return array_; }
  [[nodiscard]] cudaTextureObject_t handle() const { return handle_; }
  // As the driver reports it.
  [[nodiscard]] const cudaTextureDesc& descriptor() const { return descriptor_; }

 private:
  const CudaArray& array_;
  cudaTextureObject_t handle_ = 0;
  cudaTextureDesc descriptor_{};
  Undo undo_;
};

}  // namespace torch_ops::runtime
