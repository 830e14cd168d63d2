// A DMA engine takes a fixed time for each row. A kernel does not, and reaches pinned memory too.
#include <algorithm>
#include <cstring>

#include "torch_ops/copy.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops::copy {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadUnits = 4;
// Enough to fill the link to the host, while most of the GPU stays free for other streams.
constexpr int kBlocksForHost = 64;

// With no `from`, it stores `value`.
template <class Unit>
__global__ __launch_bounds__(kThreads) void strided_copy_kernel(
    Unit* to, const Unit* from, Unit value, const __grid_constant__ ElementLoop loop) {
  constexpr std::int64_t kBlockUnits = kThreads * kThreadUnits;
  for (std::int64_t first = blockIdx.x * kBlockUnits + threadIdx.x; first < loop.count;
       first += gridDim.x * kBlockUnits) {
    ElementOffsets offsets[kThreadUnits];
    Unit units[kThreadUnits];
#pragma unroll
    for (int i = 0; i < kThreadUnits; ++i)
      offsets[i] = loop.offsets(min(first + i * kThreads, loop.count - 1));
#pragma unroll
    for (int i = 0; i < kThreadUnits; ++i) units[i] = from != nullptr ? from[offsets[i].x] : value;
#pragma unroll
    for (int i = 0; i < kThreadUnits; ++i) {
      if (first + i * kThreads < loop.count) to[offsets[i].out] = units[i];
    }
  }
}

// Turns a pinned address into the device's for it. Returns whether it was a pinned one.
template <class Void>
bool map_to_device(Void*& address) {
  if (address == nullptr) return false;
  cudaPointerAttributes attributes{};
  runtime::check(cudaPointerGetAttributes(&attributes, address), "look up an address");
  require(attributes.devicePointer != nullptr, "a kernel cannot reach pageable memory");
  address = attributes.devicePointer;
  return attributes.type == cudaMemoryTypeHost;
}

// `pattern` is 16 bytes, for a region without `from`.
void launch(Region region, const void* pattern, cudaStream_t stream) {
  if (region.loop.count == 0) return;
  const bool writes_host = map_to_device(region.to);
  const bool crosses_to_host = map_to_device(region.from) || writes_host;
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(region.to) | reinterpret_cast<std::uintptr_t>(region.from);
  int unit_bytes = region.element_bytes;
  for (; unit_bytes < kPackBytes && addresses % (2 * unit_bytes) == 0 &&
         region.loop.divides_into_packs(2);
       unit_bytes *= 2) {
    region.loop = region.loop.in_packs(2);
  }
  const int blocks = std::min<std::int64_t>(ceil_div(region.loop.count, kThreads * kThreadUnits),
                                            crosses_to_host ? kBlocksForHost : 1 << 30);
  const auto launch_if_unit = [&]<class Unit>(Unit value) {
    if (sizeof(Unit) != unit_bytes) return;
    if (pattern != nullptr) std::memcpy(&value, pattern, sizeof(Unit));
    strided_copy_kernel<<<blocks, kThreads, 0, stream>>>(
        static_cast<Unit*>(region.to), static_cast<const Unit*>(region.from), value, region.loop);
  };
  launch_if_unit(std::uint8_t{});
  launch_if_unit(std::uint16_t{});
  launch_if_unit(std::uint32_t{});
  launch_if_unit(uint2{});
  launch_if_unit(uint4{});
  runtime::check(cudaGetLastError(), "launch a copy");
}

}  // namespace

void launch_kernel(Region region, cudaStream_t stream) { launch(region, nullptr, stream); }

void launch_fill(Region region, cudaStream_t stream) {
  std::byte pattern[kPackBytes];
  for (int at = 0; at < kPackBytes; at += region.element_bytes)
    std::memcpy(pattern + at, region.from, region.element_bytes);
  region.from = nullptr;
  launch(region, pattern, stream);
}

}  // namespace torch_ops::copy
