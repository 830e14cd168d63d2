#include "blas1/transfer_lanes.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops::blas1 {
namespace {

using runtime::check;

constexpr unsigned kMaxLanes = 8;

// A lane is made when it is first needed, and then kept.
struct LanePool {
  std::mutex mutex;
  std::array<std::optional<Lane>, kMaxLanes> lanes;
};

LanePool& pool_of(int device) {
  static std::mutex mutex;
  static auto& pools = *new std::map<int, LanePool>;  // Never destroyed: CUDA may be gone by then.
  const std::scoped_lock lock(mutex);
  return pools[device];
}

}  // namespace

Lane::Lane() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  stream_.reset(stream);
  void* memory = nullptr;
  check(cudaMallocHost(&memory, kSlots * kChunkBytes), "allocate a pinned transfer buffer");
  pinned_.reset(static_cast<std::byte*>(memory));
  check(cudaMalloc(&memory, kSlots * kChunkBytes), "allocate a transfer buffer on the GPU");
  device_.reset(static_cast<std::byte*>(memory));
}

void Lane::upload(int slot, std::size_t bytes) const {
  check(cudaMemcpyAsync(device(slot), pinned(slot), bytes, cudaMemcpyHostToDevice, stream()),
        "copy a chunk to the GPU");
}

void Lane::download(int slot, std::size_t bytes) const {
  check(cudaMemcpyAsync(pinned(slot), device(slot), bytes, cudaMemcpyDeviceToHost, stream()),
        "copy a chunk from the GPU");
  check(cudaStreamSynchronize(stream()), "finish a chunk");
}

void for_each_chunk(std::int64_t chunks,
                    const std::function<void(const Lane&, std::int64_t)>& process) {
  if (chunks == 0) return;
  const int device = runtime::current_device();
  LanePool& pool = pool_of(device);
  const std::scoped_lock lock(pool.mutex);

  std::atomic<std::int64_t> next = 0;
  const auto drive = [&](std::optional<Lane>& lane) {
    const runtime::DeviceScope scope(device);  // First, as a new thread starts out on device 0.
    const runtime::SetUpDuringCapture beside_any_capture;
    if (!lane) lane.emplace();
    for (std::int64_t chunk = next++; chunk < chunks; chunk = next++) process(*lane, chunk);
  };
  const std::int64_t lanes = std::clamp(std::thread::hardware_concurrency(), 2U, kMaxLanes);
  std::vector<std::future<void>> others;  // Their destructors wait, should anything throw.
  for (std::int64_t i = 1; i < std::min(lanes, chunks); ++i) {
    others.push_back(std::async(std::launch::async, drive, std::ref(pool.lanes.at(i))));
  }
  drive(pool.lanes.front());
  for (std::future<void>& other : others) other.get();
}

}  // namespace torch_ops::blas1
