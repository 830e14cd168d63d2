// Addresses and the device memory behind them, which the driver hands out separately.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "torch_ops/runtime/driver.h"
#include "torch_ops/runtime/undo.h"

namespace torch_ops::runtime {

// Sizes and addresses below are multiples of this.
std::size_t page_bytes(const Driver& calls, int device);

// The memory goes back to the device when no process has a handle to it or a mapping of it.
class PhysicalMemory {
 public:
  // Its content is undefined.
  PhysicalMemory(const Driver& calls, int device, std::size_t bytes);

  // Another process's memory. The caller still closes the descriptor.
  struct Exported {
    int descriptor;
    std::size_t bytes;
  };
  PhysicalMemory(const Driver& calls, Exported exported);
  [[nodiscard]] int export_descriptor() const;

  [[nodiscard]] CUmemGenericAllocationHandle handle() const { return handle_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  const Driver& calls_;
  CUmemGenericAllocationHandle handle_ = 0;
  std::size_t bytes_;
  Undo undo_;
};

CUdeviceptr reserve_addresses(const Driver& calls, std::size_t bytes, std::size_t alignment,
                              Undo& undo);

// For reading and writing by those devices.
void map_memory(const Driver& calls, CUdeviceptr address, CUmemGenericAllocationHandle memory,
                std::size_t bytes, std::span<const int> devices, Undo& undo);

// One address for good, and memory behind as much of it as is needed. It is not thread-safe.
class GrowableBuffer {
 public:
  // A mapping cannot be partly undone, so this bounds what is mapped beyond the need.
  static constexpr std::size_t kMaxChunkBytes = 64 << 20;

  GrowableBuffer(int device, std::size_t max_bytes);

  [[nodiscard]] CUdeviceptr address() const { return address_; }
  [[nodiscard]] std::size_t mapped_bytes() const { return mapped_bytes_; }

  // If it throws, nothing has changed.
  void grow_to(std::size_t bytes);
  // Unmaps the chunks that lie wholly beyond. No kernel may be using them.
  void shrink_to(std::size_t bytes);

  // For sharing: the chunks that hold the first `bytes`, which another buffer maps in that order.
  [[nodiscard]] std::vector<std::shared_ptr<PhysicalMemory>> chunks_of(std::size_t bytes) const;
  void map_next(std::shared_ptr<PhysicalMemory> memory);

 private:
  struct Chunk {
    std::shared_ptr<PhysicalMemory> memory;
    Undo mapping;
  };

  int device_;
  std::size_t page_bytes_;
  std::size_t reserved_bytes_;
  std::size_t mapped_bytes_ = 0;
  Undo reservation_;
  CUdeviceptr address_;
  std::vector<std::unique_ptr<Chunk>> chunks_;
};

}  // namespace torch_ops::runtime
