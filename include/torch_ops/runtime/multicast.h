// A buffer on each of several devices, and one more address whose stores go to all of them.
#pragma once

#include <deque>
#include <vector>

#include "torch_ops/runtime/virtual_memory.h"

namespace torch_ops::runtime {

class MulticastBuffer {
 public:
  // An error names the stage that failed, and leaves nothing behind. The content is undefined.
  MulticastBuffer(const Driver& calls, const std::vector<int>& devices, std::size_t bytes);

  // Only for multimem instructions.
  [[nodiscard]] CUdeviceptr multicast_address() const { return multicast_address_; }
  // In the devices' order.
  [[nodiscard]] const std::vector<CUdeviceptr>& addresses() const { return addresses_; }

 private:
  CUdeviceptr multicast_address_ = 0;
  std::vector<CUdeviceptr> addresses_;
  std::deque<PhysicalMemory> memories_;
  Undo undo_;
};

}  // namespace torch_ops::runtime
