#include "torch_ops/runtime/multicast.h"

#include <algorithm>

#include "torch_ops/core/arithmetic.h"

namespace torch_ops::runtime {

MulticastBuffer::MulticastBuffer(const Driver& calls, const std::vector<int>& devices,
                                 std::size_t bytes) {
  for (const int device : devices) {
    require(std::ranges::count(devices, device) == 1, "cuda:", device, " is listed twice");
    if (!calls.has(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, device)) {
      throw UnsupportedError(concat("cuda:", device, " lacks multicast, which needs an NVSwitch"));
    }
  }
  require(devices.size() >= 2, "multicast needs at least two devices, got ", devices.size());

  CUmulticastObjectProp properties{};
  properties.numDevices = devices.size();
  properties.size = std::max<std::size_t>(bytes, 1);
  std::size_t unit = 0;
  calls.check(calls.multicast_get_granularity(&unit, &properties, CU_MULTICAST_GRANULARITY_MINIMUM),
              "tell the multicast granularity");
  for (const int device : devices) unit = std::max(unit, page_bytes(calls, device));
  const std::size_t size = properties.size = round_up(properties.size, unit);

  CUmemGenericAllocationHandle team = 0;
  calls.check(calls.multicast_create(&team, &properties), "create the multicast object");
  undo_.add([&calls, team] { calls.mem_release(team); });
  // All of them first: binding blocks until every device has been added.
  for (const int device : devices) {
    calls.check(calls.multicast_add_device(team, device),
                concat("add cuda:", device, " to the multicast object"));
  }
  for (const int device : devices) {
    const CUmemGenericAllocationHandle memory =
        memories_.emplace_back(calls, device, size).handle();
    calls.check(calls.multicast_bind_mem(team, 0, memory, 0, size, 0),
                concat("bind the memory of cuda:", device, " to the multicast object"));
    undo_.add([&calls, team, device, size] { calls.multicast_unbind(team, device, 0, size); });
    addresses_.push_back(reserve_addresses(calls, size, unit, undo_));
    map_memory(calls, addresses_.back(), memory, size, devices, undo_);
  }
  multicast_address_ = reserve_addresses(calls, size, unit, undo_);
  map_memory(calls, multicast_address_, team, size, devices, undo_);
}

}  // namespace torch_ops::runtime
