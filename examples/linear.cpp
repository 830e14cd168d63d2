// The linear layer from C++, with neither Python nor PyTorch. docs/development.md says how to build
// it.
#include <cuda_fp16.h>

#include <cstdio>
#include <exception>
#include <memory>
#include <vector>

#include "torch_ops/gemm.h"
#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"

namespace {

using namespace torch_ops;
using DeviceMemory = std::unique_ptr<void, cudaError_t (*)(void*)>;

constexpr int kTokens = 16;
constexpr int kOutputs = 6144;
constexpr int kInputs = 4096;

DeviceMemory allocate(std::size_t bytes) {
  void* memory = nullptr;
  runtime::check(cudaMalloc(&memory, bytes), "allocate");
  return {memory, cudaFree};
}

// Small integers, so that the product is exact.
int element(int row, int column) { return (row + column * column) % 7 % 3 - 1; }

DeviceMemory matrix(int rows) {
  std::vector<__half> values;
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < kInputs; ++column) values.emplace_back(element(row, column));
  }
  DeviceMemory memory = allocate(values.size() * sizeof(__half));
  runtime::check(
      cudaMemcpy(memory.get(), values.data(), values.size() * sizeof(__half), cudaMemcpyDefault),
      "upload");
  return memory;
}

int count_wrong(const std::vector<__half>& result) {
  int wrong = 0;
  for (int index = 0; index < kTokens * kOutputs; ++index) {
    int sum = 0;
    for (int k = 0; k < kInputs; ++k)
      sum += element(index / kOutputs, k) * element(index % kOutputs, k);
    if (result[index] != __half(sum)) ++wrong;
  }
  return wrong;
}

}  // namespace

int main() try {
  require(runtime::has_usable_device(), "it needs a CUDA device");
  const DeviceMemory x = matrix(kTokens);
  const DeviceMemory weight = matrix(kOutputs);
  std::vector<__half> result(std::size_t{kTokens} * kOutputs);
  const DeviceMemory out = allocate(result.size() * sizeof(__half));

  cudaStream_t stream = nullptr;
  const auto linear = prepare_linear(
      LinearProblem::contiguous(kTokens, kOutputs, kInputs, DType::kFloat16), stream);
  const DeviceMemory workspace = allocate(linear->launcher->workspace_bytes());
  linear->launcher->launch({.x = x.get(), .weight = weight.get(), .out = out.get()},
                           workspace.get(), stream);

  runtime::check(
      cudaMemcpy(result.data(), out.get(), result.size() * sizeof(__half), cudaMemcpyDefault),
      "download");
  const int wrong = count_wrong(result);
  std::printf("%s: %d wrong of %zu\n", plan_name(linear->choice.plan).c_str(), wrong,
              result.size());
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
