#include <optional>

#include "torch_ops/copy.h"
#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops::copy {
namespace {

bool starts_with_row(const ElementLoop& loop) {
  return loop.dims[0].stride == ElementOffsets{1, 1, 1};
}

std::optional<cudaMemcpy3DParms> as_transfer(const Region& region) {
  const ElementLoop& loop = region.loop;
  const int first = starts_with_row(loop) ? 1 : 0;
  if (loop.depth - first > 2) return {};
  const std::int64_t width = region.row_bytes();
  const ElementLoop::Dim rows = loop.depth > first ? loop.dims[first] : ElementLoop::Dim{};
  const ElementLoop::Dim slices =
      loop.depth > first + 1 ? loop.dims[first + 1] : ElementLoop::Dim{};
  const std::int64_t max_pitch = runtime::device_attribute(cudaDevAttrMaxPitch);

  const auto side = [&](const void* data,
                        std::int64_t ElementOffsets::* which) -> std::optional<cudaPitchedPtr> {
    const std::int64_t pitch = rows.size > 1 ? rows.stride.*which * region.element_bytes : width;
    if (pitch < width || pitch > max_pitch) return {};
    const std::int64_t slice =
        slices.size > 1 ? slices.stride.*which * region.element_bytes : pitch * rows.size;
    if (slice % pitch != 0 || slice / pitch < rows.size) return {};
    return cudaPitchedPtr{const_cast<void*>(data), static_cast<std::size_t>(pitch),
                          static_cast<std::size_t>(width), static_cast<std::size_t>(slice / pitch)};
  };
  const auto to = side(region.to, &ElementOffsets::out);
  const auto from = side(region.from, &ElementOffsets::x);
  if (!to || !from) return {};
  cudaMemcpy3DParms transfer{};
  transfer.dstPtr = *to;
  transfer.srcPtr = *from;
  transfer.extent = {static_cast<std::size_t>(width), static_cast<std::size_t>(rows.size),
                     static_cast<std::size_t>(slices.size)};
  transfer.kind = cudaMemcpyDefault;
  return transfer;
}

}  // namespace

std::int64_t Region::row_bytes() const {
  return (starts_with_row(loop) ? loop.dims[0].size : 1) * element_bytes;
}

bool fits_dma(const Region& region) { return region.loop.is_flat() || as_transfer(region); }

void launch_dma(const Region& region, cudaStream_t stream) {
  if (region.loop.is_flat()) {
    return runtime::check(
        cudaMemcpyAsync(region.to, region.from, region.row_bytes(), cudaMemcpyDefault, stream),
        "copy");
  }
  const std::optional<cudaMemcpy3DParms> transfer = as_transfer(region);
  require(transfer.has_value(), "these strides do not fit a DMA transfer");
  runtime::check(cudaMemcpy3DAsync(&*transfer, stream), "copy a region");
}

}  // namespace torch_ops::copy
