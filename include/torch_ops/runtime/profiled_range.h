#pragma once

#include <string>

namespace torch_ops::runtime {

// An NVTX range of this thread. Profilers collect on the current device while any of these lives.
class ProfiledRange {
 public:
  explicit ProfiledRange(const std::string& name);
  ~ProfiledRange();
  ProfiledRange(const ProfiledRange&) = delete;
  ProfiledRange& operator=(const ProfiledRange&) = delete;

 private:
  int device_;
};

}  // namespace torch_ops::runtime
