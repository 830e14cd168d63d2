// Streams host memory through the GPU in chunks.
//
// One thread's memcpy is several times slower than PCIe, and first touching the result's pages is
// slower still. So each lane has a thread, a stream and buffers of its own, and takes a chunk all
// the way there and back. The lanes overlap one another's copies, transfers and kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace torch_ops::blas1 {

inline constexpr std::size_t kChunkBytes = 2 << 20;

class Lane {
 public:
  // Two inputs, and one for a reduction's result and workspace.
  static constexpr int kSlots = 3;

  Lane();

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] std::byte* pinned(int slot) const { return pinned_.get() + slot * kChunkBytes; }
  [[nodiscard]] std::byte* device(int slot) const { return device_.get() + slot * kChunkBytes; }

  void upload(int slot, std::size_t bytes) const;
  // Returns once the bytes are in the pinned slot.
  void download(int slot, std::size_t bytes) const;

 private:
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
  std::unique_ptr<std::byte, decltype(&cudaFreeHost)> pinned_{nullptr, cudaFreeHost};
  std::unique_ptr<std::byte, decltype(&cudaFree)> device_{nullptr, cudaFree};
};

// Calls process(lane, chunk) for every chunk, on the current device and from several threads.
// Concurrent callers take turns, which bounds the memory; they would share one PCIe link anyway.
void for_each_chunk(std::int64_t chunks,
                    const std::function<void(const Lane&, std::int64_t)>& process);

}  // namespace torch_ops::blas1
