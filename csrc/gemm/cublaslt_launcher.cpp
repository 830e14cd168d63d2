#include "gemm/cublaslt_launcher.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "gemm/cublaslt_matmul.h"
#include "gemm/separate_epilogue.h"
#include "torch_ops/core/error.h"

namespace torch_ops::cublaslt {
namespace {

constexpr std::int64_t kWorkspaceBytes = 32'000'000;
constexpr std::int64_t kMaxExtent = std::numeric_limits<int>::max();

bool fits_one_call(const LinearProblem& problem) {
  return std::min({problem.m, problem.n, problem.k}) > 0 && can_fuse(problem) &&
         std::max({problem.m, problem.n, problem.out.stride, problem.residual.stride}) < kMaxExtent;
}

class FusedLauncher final : public LinearLauncher {
 public:
  explicit FusedLauncher(const Matmul& matmul) : matmul_(matmul) {}

  [[nodiscard]] std::size_t workspace_bytes() const override { return matmul_.workspace_bytes(); }

  void launch(const LinearPointers& pointers, void* workspace, cudaStream_t stream) const override {
    matmul_.launch(pointers, workspace, stream);
  }

 private:
  Matmul matmul_;
};

// Unrounded sums go to the workspace and our own epilogue finishes them, so the result is still
// rounded once. The output is done in panels to keep that workspace bounded.
class StagedLauncher final : public LinearLauncher {
 public:
  StagedLauncher(const LinearProblem& problem, const DeviceDescription& device)
      : problem_(problem) {
    if (problem.m == 0 || problem.n == 0) return;
    // A cut falls on a multiple of 256, which keeps every operand's alignment.
    const DType sum_dtype = accumulator_dtype(problem.dtype);
    const std::int64_t capacity = kSumsBytes / size_bytes(sum_dtype);
    const auto cut = [](std::int64_t extent, std::int64_t most) {
      return extent <= most ? extent : most / 256 * 256;
    };
    panel_n_ = cut(problem.n, capacity / std::min<std::int64_t>(problem.m, 2048) / 8 * 8);
    sums_stride_ = round_up(panel_n_, 8);
    panel_m_ = cut(problem.m, capacity / sums_stride_);
    if (problem.k == 0) return;
    sums_bytes_ = round_up(panel_m_ * sums_stride_ * size_bytes(sum_dtype), 256);
    for (const std::int64_t m : {panel_m_, problem.m % panel_m_}) {
      for (const std::int64_t n : {panel_n_, problem.n % panel_n_}) {
        if (m > 0 && n > 0) add_matmul(m, n, device);
      }
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return sums_bytes_ + scratch_bytes_;
  }

  void launch(const LinearPointers& pointers, void* workspace, cudaStream_t stream) const override {
    for (std::int64_t column = 0; column < problem_.n; column += panel_n_) {
      for (std::int64_t row = 0; row < problem_.m; row += panel_m_) {
        LinearProblem panel = problem_;
        panel.m = std::min(panel_m_, problem_.m - row);
        panel.n = std::min(panel_n_, problem_.n - column);
        const LinearPointers at = pointers_at(pointers, row, column);
        void* sums = problem_.k > 0 ? workspace : nullptr;
        if (sums != nullptr) {
          matmuls_.at({panel.m, panel.n})
              .launch({.x = at.x, .weight = at.weight, .out = sums},
                      static_cast<char*>(workspace) + sums_bytes_, stream);
        }
        launch_separate_epilogue(panel, at, sums, sums_stride_, stream);
      }
    }
  }

 private:
  static constexpr std::int64_t kSumsBytes = 24 << 20;

  void add_matmul(std::int64_t m, std::int64_t n, const DeviceDescription& device) {
    LinearProblem plain = problem_;
    plain.m = m;
    plain.n = n;
    plain.activation = Activation::kNone;
    plain.bias = plain.residual = {};
    plain.out_dtype = accumulator_dtype(plain.dtype);
    plain.out = MatrixLayout::of(nullptr, sums_stride_, plain.out_dtype);
    Matmul matmul(plain, device, kWorkspaceBytes - kSumsBytes);
    require(matmul.select({}), "cuBLASLt has no algorithm for it");
    scratch_bytes_ = std::max(scratch_bytes_, matmul.workspace_bytes());
    matmuls_.emplace(std::pair(m, n), matmul);
  }

  [[nodiscard]] LinearPointers pointers_at(const LinearPointers& origin, std::int64_t row,
                                           std::int64_t column) const {
    const auto move = [](const void* data, std::int64_t elements, DType dtype) -> const void* {
      if (data == nullptr) return nullptr;
      return static_cast<const char*>(data) + elements * size_bytes(dtype);
    };
    const auto rows = [](const MatrixLayout& layout, std::int64_t count) {
      return layout.transposed ? count : count * layout.stride;
    };
    const LinearProblem& p = problem_;
    return {move(origin.x, rows(p.x, row), p.dtype),
            move(origin.weight, rows(p.weight, column), p.dtype),
            move(origin.bias, column, p.dtype),
            move(origin.residual, rows(p.residual, row) + column, p.out_dtype),
            const_cast<void*>(move(origin.out, rows(p.out, row) + column, p.out_dtype))};
  }

  LinearProblem problem_;
  std::int64_t panel_m_ = 0;
  std::int64_t panel_n_ = 0;
  std::int64_t sums_stride_ = 0;
  std::size_t sums_bytes_ = 0;
  std::size_t scratch_bytes_ = 0;
  std::map<std::pair<std::int64_t, std::int64_t>, Matmul> matmuls_;  // By the panel's size.
};

}  // namespace

std::unique_ptr<const LinearLauncher> make_launcher(const LinearProblem& problem,
                                                    const DeviceDescription& device,
                                                    const CublasLtPlan& plan) {
  if (fits_one_call(problem)) {
    Matmul matmul(problem, device, kWorkspaceBytes);
    if (matmul.select(plan)) return std::make_unique<FusedLauncher>(matmul);
  }
  require(!plan.algorithm, "cuBLASLt does not accept that algorithm for these operands");
  return std::make_unique<StagedLauncher>(problem, device);
}

std::vector<CublasLtPlan> named_plans(const LinearProblem& problem,
                                      const DeviceDescription& device) {
  if (!fits_one_call(problem)) return {};
  Matmul matmul(problem, device, kWorkspaceBytes);
  std::vector<CublasLtPlan> plans = matmul.suggestions();
  std::erase_if(plans, [&](const CublasLtPlan& plan) { return !matmul.select(plan); });
  return plans;
}

}  // namespace torch_ops::cublaslt
