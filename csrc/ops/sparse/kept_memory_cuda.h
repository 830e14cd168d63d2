// Device memory that an operator keeps between calls, and the CUDA graphs that come to read it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include <future>
#include <memory>
#include <variant>

namespace torch_ops::ops::sparse {

// Allocates a long-lived vector for the current stream, which must not be capturing. Another thread
// does so, because while torch.compile warms a graph up, all that this thread allocates goes to the
// graph's pool, where only the graph's results may outlive the run.
inline at::Tensor empty_to_keep(std::int64_t size, at::TensorOptions options) {
  const auto allocate = [&, stream = c10::cuda::getCurrentCUDAStream()] {
    const c10::cuda::CUDAStreamGuard on_stream(stream);
    return at::Tensor(at::detail::empty_cuda({size}, options));
  };
  return std::async(std::launch::async, allocate).get();
}

// Tells whether any of the graphs that were added, or an executable made from one, still exists.
class CapturedGraphs {
 public:
  // Adds the graph that the current stream is capturing.
  void add_captured_graph() {
    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    C10_CUDA_CHECK(
        cudaStreamGetCaptureInfo(c10::cuda::getCurrentCUDAStream(), &status, nullptr, &graph));
    // CUDA runs this on a thread of its own, where nothing may call CUDA or free device memory.
    const auto drop = [](void* share) { delete static_cast<Token*>(share); };
    cudaUserObject_t object = nullptr;
    C10_CUDA_CHECK(
        cudaUserObjectCreate(&object, new Token(token_), drop, 1, cudaUserObjectNoDestructorSync));
    C10_CUDA_CHECK(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
  }

  [[nodiscard]] bool any_is_alive() const { return token_.use_count() > 1; }

 private:
  using Token = std::shared_ptr<std::monostate>;

  Token token_ = std::make_shared<std::monostate>();  // Each graph holds a share.
};

}  // namespace torch_ops::ops::sparse
