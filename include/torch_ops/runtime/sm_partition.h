// Green contexts: streams whose kernels run on some of a device's SMs only.
#pragma once

#include <vector>

#include "torch_ops/runtime/driver.h"
#include "torch_ops/runtime/undo.h"

namespace torch_ops::runtime {

// A device's SMs in the smallest equal groups that the driver makes, and the spare ones. Only
// pieces of one split are sure to be disjoint, and only they can be combined.
class SmGroups {
 public:
  explicit SmGroups(int device);

  [[nodiscard]] int count() const { return static_cast<int>(groups_.size()); }
  [[nodiscard]] int group_sms() const { return static_cast<int>(groups_.front().sm.smCount); }
  [[nodiscard]] int spare_sms() const { return static_cast<int>(spare_.sm.smCount); }

 private:
  friend class SmPartition;

  int device_;
  std::vector<CUdevResource> groups_;
  CUdevResource spare_{};
};

class SmPartition {
 public:
  SmPartition(const SmGroups& groups, int first, int count, bool with_spare);

  [[nodiscard]] CUstream stream() const { return stream_; }
  [[nodiscard]] int sm_count() const;

 private:
  CUstream stream_ = nullptr;
  int sm_count_ = 0;
  Undo undo_;
};

}  // namespace torch_ops::runtime
