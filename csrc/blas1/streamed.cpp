// The level-1 kernels on vectors in host memory.
#include <cstring>
#include <numeric>
#include <vector>

#include "blas1/transfer_lanes.h"
#include "torch_ops/blas1.h"

namespace torch_ops {
namespace {

using blas1::kChunkBytes;
using blas1::Lane;

constexpr int kXSlot = 0;
constexpr int kYSlot = 1;
constexpr int kSumSlot = 2;
static_assert(kPackBytes + kMaxDotWorkspaceBytes <= kChunkBytes);

std::int64_t chunk_count(const HostVectors& vectors) {
  return ceil_div(vectors.count * size_bytes(vectors.dtype), std::int64_t{kChunkBytes});
}

HostVectors upload_chunk(const Lane& lane, const HostVectors& vectors, std::int64_t chunk) {
  const std::int64_t most = std::int64_t{kChunkBytes} / size_bytes(vectors.dtype);
  const HostVectors part = vectors.slice(chunk * most, most);
  const auto upload = [&](const HostVector& vector, int slot) {
    part.gather(vector, lane.pinned(slot));
    lane.upload(slot, part.count * size_bytes(part.dtype));
  };
  upload(part.x, kXSlot);
  if (part.has_y()) upload(part.y, kYSlot);
  return part;
}

}  // namespace

void axpy_through_gpu(const HostVectors& vectors, double a, void* out) {
  blas1::for_each_chunk(chunk_count(vectors), [&](const Lane& lane, std::int64_t chunk) {
    const HostVectors part = upload_chunk(lane, vectors, chunk);
    launch_axpy({.dtype = part.dtype,
                 .a = {.value = a},
                 .x = lane.device(kXSlot),
                 .y = part.has_y() ? lane.device(kYSlot) : nullptr,
                 .out = lane.device(kXSlot)},
                ElementLoop::flat(part.count), lane.stream());
    const std::size_t bytes = part.count * size_bytes(part.dtype);
    lane.download(kXSlot, bytes);
    std::memcpy(static_cast<std::byte*>(out) + chunk * kChunkBytes, lane.pinned(kXSlot), bytes);
  });
}

double dot_through_gpu(const HostVectors& vectors) {
  // Added in the chunks' order afterwards, so that it does not matter which lane took which.
  std::vector<double> sums(chunk_count(vectors));
  blas1::for_each_chunk(std::ssize(sums), [&](const Lane& lane, std::int64_t chunk) {
    const HostVectors part = upload_chunk(lane, vectors, chunk);
    launch_dot({.dtype = part.dtype,
                .out_dtype = part.dtype,
                .count = part.count,
                .x = lane.device(kXSlot),
                .y = lane.device(kYSlot),
                .out = lane.device(kSumSlot)},
               lane.device(kSumSlot) + kPackBytes, lane.stream());
    lane.download(kSumSlot, size_bytes(part.dtype));
    const void* sum = lane.pinned(kSumSlot);
    sums[chunk] = part.dtype == DType::kFloat32 ? *static_cast<const float*>(sum)
                                                : *static_cast<const double*>(sum);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace torch_ops
