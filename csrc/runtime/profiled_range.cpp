#include "torch_ops/runtime/profiled_range.h"

#include <cuda_profiler_api.h>
#include <nvtx3/nvToolsExt.h>

#include <map>
#include <mutex>

#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops::runtime {
namespace {

// The profiler's switch does not nest.
struct OpenRanges {
  std::mutex mutex;
  std::map<int, int> by_device;
};

OpenRanges& open_ranges() {
  static auto& ranges = *new OpenRanges;
  return ranges;
}

}  // namespace

ProfiledRange::ProfiledRange(const std::string& name) : device_(current_device()) {
  const std::scoped_lock lock(open_ranges().mutex);
  int& open = open_ranges().by_device[device_];
  if (open == 0) check(cudaProfilerStart(), "start the profiler");
  ++open;
  nvtxRangePushA(name.c_str());
}

ProfiledRange::~ProfiledRange() {
  nvtxRangePop();
  const std::scoped_lock lock(open_ranges().mutex);
  if (--open_ranges().by_device[device_] == 0) clean_up_on(device_, cudaProfilerStop);
}

}  // namespace torch_ops::runtime
