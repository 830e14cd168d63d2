#include "torch_ops/runtime/sm_partition.h"

#include <algorithm>

#include "torch_ops/runtime/context.h"

namespace torch_ops::runtime {

SmGroups::SmGroups(int device) : device_(device) {
  const DeviceScope scope(device);
  CUdevResource all{};
  check(driver().device_get_dev_resource(device, &all, CU_DEV_RESOURCE_TYPE_SM), "list the SMs");
  unsigned count = all.sm.smCount;
  groups_.resize(count);
  const unsigned least = std::max(all.sm.minSmPartitionSize, all.sm.smCoscheduledAlignment);
  check(driver().dev_sm_resource_split_by_count(groups_.data(), &count, &all, &spare_, 0, least),
        "split the SMs");
  if (count == 0) throw UnsupportedError(concat("the SMs of cuda:", device, " cannot be split"));
  groups_.resize(count);
}

SmPartition::SmPartition(const SmGroups& groups, int first, int count, bool with_spare) {
  require(first >= 0 && count >= 0 && first + count <= groups.count(), "there are ", groups.count(),
          " groups of SMs, not ", count, " from number ", first);
  const DeviceScope scope(groups.device_);
  const SetUpDuringCapture set_up;
  std::vector pieces(groups.groups_.begin() + first, groups.groups_.begin() + first + count);
  if (with_spare && groups.spare_sms() > 0) pieces.push_back(groups.spare_);
  CUdevResourceDesc description = nullptr;
  check(driver().dev_resource_generate_desc(&description, pieces.data(), pieces.size()),
        "combine groups of SMs");
  CUgreenCtx context = nullptr;
  check(
      driver().green_ctx_create(&context, description, groups.device_, CU_GREEN_CTX_DEFAULT_STREAM),
      "create a green context");
  undo_.add([context] { driver().green_ctx_destroy(context); });
  check(driver().green_ctx_stream_create(&stream_, context, CU_STREAM_NON_BLOCKING, 0),
        "create a green context's stream");
  undo_.add([this] { driver().stream_destroy(stream_); });
  sm_count_ = partition_sm_count(stream_);
}

int SmPartition::sm_count() const { return sm_count_; }

}  // namespace torch_ops::runtime
