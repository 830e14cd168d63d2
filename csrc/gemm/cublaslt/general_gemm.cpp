// From a general product to its launcher, by way of cuBLASLt's heuristics and a cache.
#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "gemm/cublaslt/matmul.h"
#include "torch_ops/gemm.h"

namespace torch_ops {
namespace {

class MatmulLauncher final : public GemmLauncher {
 public:
  MatmulLauncher(const GemmProblem& problem, const DeviceDescription& device)
      : matmul_(problem.product, device, cublaslt::kWorkspaceBytes, problem.batch) {
    const LinearProblem& product = problem.product;
    require(matmul_.select({}), "cuBLASLt has no algorithm for M=", product.m, ", N=", product.n,
            ", K=", product.k, " in a batch of ", problem.batch.count);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return matmul_.workspace_bytes(); }

  void launch(const LinearPointers& pointers, GemmFactors factors, void* workspace,
              cudaStream_t stream) const override {
    matmul_.launch(pointers, workspace, stream, factors);
  }

 private:
  cublaslt::Matmul matmul_;
};

using Request = std::pair<GemmProblem, const DeviceDescription*>;

struct RequestHash {
  std::size_t operator()(const Request& request) const {
    return request.first.product.hash() * 31 + request.first.batch.count;
  }
};

}  // namespace

bool can_run_gemm(const GemmProblem& problem) {
  const LinearProblem& product = problem.product;
  return std::min({product.m, product.n, product.k, problem.batch.count}) > 0 &&
         std::max(product.m, product.n) <= GemmProblem::kMaxExtent &&
         problem.batch.count <= GemmProblem::kMaxBatch &&
         cublaslt::can_fuse(product, problem.is_scaled);
}

std::shared_ptr<const GemmLauncher> prepare_gemm(const GemmProblem& problem, cudaStream_t stream) {
  constexpr std::size_t kMaxEntries = 1 << 15;
  static std::mutex mutex;
  static auto& cache =
      *new std::unordered_map<Request, std::shared_ptr<const GemmLauncher>, RequestHash>;
  const Request request{problem, &describe_device(stream)};
  const std::scoped_lock lock(mutex);
  if (const auto found = cache.find(request); found != cache.end()) return found->second;
  require(can_run_gemm(problem), "cuBLASLt cannot do this product in one call and one rounding");
  auto launcher = std::make_shared<const MatmulLauncher>(problem, *request.second);
  if (cache.size() >= kMaxEntries) cache.clear();
  return cache[request] = launcher;
}

}  // namespace torch_ops
