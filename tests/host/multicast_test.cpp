// Multicast needs several GPUs and an NVSwitch, so its calls are checked against a fake driver.
#include "torch_ops/runtime/multicast.h"

#include <gtest/gtest.h>

#include <map>
#include <set>
#include <string>
#include <vector>

namespace torch_ops::runtime {
namespace {

using Handle = CUmemGenericAllocationHandle;
constexpr std::size_t kPage = 2 << 20;
constexpr std::size_t kMulticastUnit = 4 * kPage;

struct FakeGpus {
  std::vector<std::string> calls;  // Those that can fail.
  std::size_t failing_call = ~std::size_t{0};
  CUresult failure = CUDA_ERROR_INVALID_VALUE;
  int device_without_multicast = -1;
  std::vector<std::string> live;  // Everything is to be undone in reverse.
  std::map<CUdeviceptr, Handle> mapped;
  std::set<Handle> memories;
  Handle next = 1;
  Handle team = 0;
  unsigned devices_to_add = 0;

  CUresult call(const std::string& name, const std::string& makes = "") {
    calls.push_back(name);
    if (calls.size() - 1 == failing_call) return failure;
    if (!makes.empty()) live.push_back(makes);
    return CUDA_SUCCESS;
  }

  CUresult undo(const std::string& made) {
    EXPECT_EQ(live.empty() ? "nothing" : live.back(), made);
    std::erase(live, made);
    return CUDA_SUCCESS;
  }
};

FakeGpus gpus;  // NOLINT(bugprone-throwing-static-initialization)

Driver fake_driver() {
  Driver calls;
  calls.get_error_string.function = [](CUresult, const char** text) {
    *text = "as planned";
    return CUDA_SUCCESS;
  };
  calls.device_get_attribute.function = [](int* value, CUdevice_attribute which, CUdevice device) {
    *value =
        which == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED && device == gpus.device_without_multicast
            ? 0
            : 1;
    return CUDA_SUCCESS;
  };
  calls.mem_get_allocation_granularity.function = [](std::size_t* bytes, auto...) {
    *bytes = kPage;
    return CUDA_SUCCESS;
  };
  calls.multicast_get_granularity.function = [](std::size_t* bytes, auto...) {
    *bytes = kMulticastUnit;
    return gpus.call("granularity");
  };
  calls.multicast_create.function = [](Handle* team, const CUmulticastObjectProp* properties) {
    EXPECT_EQ(properties->size, 2 * kMulticastUnit);
    gpus.devices_to_add = properties->numDevices;
    *team = gpus.team = gpus.next++;
    return gpus.call("create", "team");
  };
  calls.multicast_add_device.function = [](Handle, CUdevice device) {
    --gpus.devices_to_add;
    return gpus.call(concat("add ", device));
  };
  calls.mem_create.function = [](Handle* memory, std::size_t, const CUmemAllocationProp* properties,
                                 unsigned long long) {
    *memory = 100 + properties->location.id;
    const CUresult status = gpus.call(concat("allocate ", properties->location.id));
    if (status == CUDA_SUCCESS) gpus.memories.insert(*memory);
    return status;
  };
  calls.mem_release.function = [](Handle handle) {
    if (handle == gpus.team) return gpus.undo("team");
    EXPECT_EQ(gpus.memories.erase(handle), 1);
    return CUDA_SUCCESS;
  };
  calls.multicast_bind_mem.function = [](Handle, std::size_t, Handle memory, auto...) {
    EXPECT_EQ(gpus.devices_to_add, 0) << "the real one would block for ever";
    return gpus.call(concat("bind ", memory - 100), concat("binding ", memory - 100));
  };
  calls.multicast_unbind.function = [](Handle, CUdevice device, auto...) {
    return gpus.undo(concat("binding ", device));
  };
  calls.mem_address_reserve.function = [](CUdeviceptr* address, auto...) {
    *address = gpus.next++;
    return gpus.call("reserve", concat("addresses ", *address));
  };
  calls.mem_address_free.function = [](CUdeviceptr address, std::size_t) {
    return gpus.undo(concat("addresses ", address));
  };
  calls.mem_map.function = [](CUdeviceptr address, std::size_t, std::size_t, Handle memory,
                              unsigned long long) {
    gpus.mapped[address] = memory;
    return gpus.call("map", concat("mapping ", address));
  };
  calls.mem_unmap.function = [](CUdeviceptr address, std::size_t) {
    return gpus.undo(concat("mapping ", address));
  };
  calls.mem_set_access.function = [](CUdeviceptr, std::size_t, const CUmemAccessDesc*,
                                     std::size_t count) {
    return gpus.call(concat("access for ", count));
  };
  return calls;
}

class Multicast : public testing::Test {
 protected:
  void SetUp() override { gpus = {}; }
  void TearDown() override { expect_nothing_left(); }

  static void expect_nothing_left() {
    EXPECT_TRUE(gpus.live.empty());
    EXPECT_TRUE(gpus.memories.empty());
  }

  template <class Thrown>
  std::string refusal(const std::vector<int>& devices = {3, 5}) {
    try {
      const MulticastBuffer buffer(calls, devices, kMulticastUnit + 1);
    } catch (const Thrown& error) {
      return error.what();
    }
    return "nothing was thrown";
  }

  Driver calls = fake_driver();
};

TEST_F(Multicast, AddsEveryDeviceBeforeItBindsAny) {
  const MulticastBuffer buffer(calls, {3, 5}, kMulticastUnit + 1);
  const std::vector<std::string> expected{
      "granularity", "create", "add 3",       "add 5",                  //
      "allocate 3",  "bind 3", "reserve",     "map",   "access for 2",  //
      "allocate 5",  "bind 5", "reserve",     "map",   "access for 2",  //
      "reserve",     "map",    "access for 2"};
  EXPECT_EQ(gpus.calls, expected);
  EXPECT_EQ(gpus.mapped.at(buffer.multicast_address()), gpus.team);
  EXPECT_EQ(gpus.mapped.at(buffer.addresses().at(0)), 103);
  EXPECT_EQ(gpus.mapped.at(buffer.addresses().at(1)), 105);
}

TEST_F(Multicast, EachFailingStepIsNamedAndLeavesNothing) {
  const std::vector<std::string> stages{"granularity",
                                        "create the multicast",
                                        "add cuda:3",
                                        "add cuda:5",  //
                                        "allocate memory on cuda:3",
                                        "bind the memory of cuda:3",
                                        "reserve",
                                        "map",
                                        "access",  //
                                        "allocate memory on cuda:5",
                                        "bind the memory of cuda:5",
                                        "reserve",
                                        "map",
                                        "access",  //
                                        "reserve",
                                        "map",
                                        "access"};
  for (std::size_t step = 0; step < stages.size(); ++step) {
    gpus = {};
    gpus.failing_call = step;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, stages[step], refusal<Error>());
    EXPECT_EQ(gpus.calls.size(), step + 1);
    expect_nothing_left();
  }
}

TEST_F(Multicast, WhatIsLackingIsOneKindOfError) {
  gpus.device_without_multicast = 5;
  EXPECT_EQ(refusal<UnsupportedError>(), "cuda:5 lacks multicast, which needs an NVSwitch");
  gpus = {};
  gpus.failing_call = 1;
  gpus.failure = CUDA_ERROR_NOT_SUPPORTED;
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "create the multicast", refusal<UnsupportedError>());
  calls.multicast_bind_mem.function = nullptr;
  EXPECT_EQ(refusal<UnsupportedError>(), "the CUDA driver lacks cuMulticastBindMem");
}

TEST_F(Multicast, BadDevicesAreRefusedBeforeAnyCall) {
  EXPECT_EQ(refusal<Error>({3, 3}), "cuda:3 is listed twice");
  EXPECT_EQ(refusal<Error>({3}), "multicast needs at least two devices, got 1");
  EXPECT_TRUE(gpus.calls.empty());
}

}  // namespace
}  // namespace torch_ops::runtime
