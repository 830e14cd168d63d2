// A second GPU and one that the build left out, by way of a fake driver and bare statuses.
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/runtime/driver.h"

namespace torch_ops::runtime {
namespace {

// Contexts are kept for good, so each test has devices of its own, and no machine has those.
constexpr int kFullDevice = 99;

struct FakeContexts {
  std::vector<int> started;
  std::vector<int> stack;
};

FakeContexts contexts;  // NOLINT(bugprone-throwing-static-initialization)

Driver fake_driver() {
  contexts = {};
  Driver calls;
  calls.get_error_string.function = [](CUresult, const char** text) {
    *text = "as planned";
    return CUDA_SUCCESS;
  };
  calls.device_primary_ctx_retain.function = [](CUcontext* context, CUdevice device) {
    if (device == kFullDevice) return CUDA_ERROR_OUT_OF_MEMORY;
    contexts.started.push_back(device);
    *context = reinterpret_cast<CUcontext>(std::intptr_t{device});
    return CUDA_SUCCESS;
  };
  calls.ctx_push_current.function = [](CUcontext context) {
    contexts.stack.push_back(static_cast<int>(reinterpret_cast<std::intptr_t>(context)));
    return CUDA_SUCCESS;
  };
  calls.ctx_pop_current.function = [](CUcontext*) {
    contexts.stack.pop_back();
    return CUDA_SUCCESS;
  };
  return calls;
}

TEST(DeviceScope, StartsOnlyItsOwnContextAndOnlyOnce) {
  const Driver calls = fake_driver();
  for (int turn = 0; turn < 2; ++turn) {
    const DeviceScope scope(calls, 91);
    EXPECT_EQ(contexts.stack, std::vector{91});
  }
  EXPECT_EQ(contexts.started, std::vector{91});
  EXPECT_TRUE(contexts.stack.empty());
}

TEST(DeviceScope, GivesBackTheContextThatItFound) {
  const Driver calls = fake_driver();
  const DeviceScope outer(calls, 92);
  {
    const DeviceScope inner(calls, 93);
    EXPECT_EQ(contexts.stack.back(), 93);
  }
  EXPECT_EQ(contexts.stack, std::vector{92});
}

TEST(DeviceScope, ThrowsRatherThanStayOnAnotherDevice) {
  const Driver calls = fake_driver();
  EXPECT_THROW(DeviceScope(calls, kFullDevice), OutOfMemoryError);
  EXPECT_TRUE(contexts.stack.empty());
}

std::string refusal(cudaError_t status) {
  try {
    check(status, "launch a kernel");
  } catch (const UnsupportedError& error) {
    return error.what();
  }
  return "nothing was thrown";
}

TEST(NoUsableCode, TheErrorGivesTheRemedy) {
  for (const cudaError_t status : {cudaErrorNoKernelImageForDevice, cudaErrorInvalidDeviceFunction,
                                   cudaErrorUnsupportedPtxVersion, cudaErrorJitCompilerNotFound,
                                   cudaErrorJitCompilationDisabled}) {
    const std::string message = refusal(status);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "torch_ops has kernels for sm_", message);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "TORCH_CUDA_ARCH_LIST unset", message);
    EXPECT_EQ(message.find("update the driver") != std::string::npos,
              status == cudaErrorUnsupportedPtxVersion);
  }
}

}  // namespace
}  // namespace torch_ops::runtime
