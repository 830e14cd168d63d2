#include "gemm/cublaslt/launcher.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "gemm/cublaslt/float8_launcher.h"
#include "gemm/cublaslt/matmul.h"
#include "gemm/group_launcher.h"
#include "torch_ops/core/error.h"

namespace torch_ops::cublaslt {
namespace {

constexpr std::int64_t kMaxExtent = std::numeric_limits<int>::max();

bool is_one_product(const LinearGroup& group) {
  const LinearProblem& problem = group.first();
  return group.layers().size() == 1 && std::min({problem.m, problem.n, problem.k}) > 0 &&
         !problem.quantize_x &&
         std::max({problem.m, problem.n, problem.out.stride, problem.residual.stride}) < kMaxExtent;
}

bool is_wide(const LinearProblem& problem) {
  return problem.out_dtype == accumulator_dtype(problem.dtype);
}

// cuBLASLt's best kernels for a few rows and a large weight take no residual.
bool adds_faster_apart(const LinearProblem& problem) {
  return is_wide(problem) && problem.has_residual() && problem.m <= 16 &&
         problem.n * problem.k >= 8 << 20;
}

bool fits_one_call(const LinearGroup& group) {
  return is_one_product(group) && can_fuse(group.first()) && !adds_faster_apart(group.first());
}

// The same product with no epilogue, and its result left unrounded.
LinearProblem sums_of(LinearProblem problem) {
  problem.activation = Activation::kNone;
  problem.bias = problem.residual = {};
  problem.out_dtype = accumulator_dtype(problem.dtype);
  return problem;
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
class StagedLauncher final : public GroupLauncher {
 public:
  // For a single layer or a gated one.
  StagedLauncher(const LinearGroup& group, const DeviceDescription& device) : GroupLauncher(group) {
    const LinearProblem& problem = group.first();
    if (problem.m == 0 || problem.n == 0) return;
    // A cut falls on a multiple of 256, which keeps every operand's alignment.
    const DType sum_dtype = accumulator_dtype(problem.dtype);
    const std::int64_t capacity = kSumsBytes / size_bytes(sum_dtype) / std::ssize(group.layers());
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
        if (m == 0 || n == 0) continue;
        for (std::size_t layer = 0; layer < group.layers().size(); ++layer) {
          add_matmul(layer, m, n, device);
        }
      }
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return group().layers().size() * sums_bytes_ + scratch_bytes_;
  }

 private:
  void run(std::span<const LinearPointers> layers, void* workspace,
           cudaStream_t stream) const override {
    const LinearProblem& problem = group().first();
    const auto part = [&](std::size_t index) {
      return static_cast<char*>(workspace) + index * sums_bytes_;
    };
    for (std::int64_t column = 0; column < problem.n; column += panel_n_) {
      for (std::int64_t row = 0; row < problem.m; row += panel_m_) {
        LinearProblem panel = problem;
        panel.m = std::min(panel_m_, problem.m - row);
        panel.n = std::min(panel_n_, problem.n - column);
        std::array<void*, 2> sums{};
        for (std::size_t layer = 0; layer < layers.size() && problem.k > 0; ++layer) {
          const LinearPointers at =
              pointers_at(group().layers()[layer], layers[layer], row, column);
          sums.at(layer) = part(layer);
          matmuls_.at({layer, panel.m, panel.n})
              .launch({.x = at.x, .weight = at.weight, .out = sums[layer]}, part(layers.size()),
                      stream);
        }
        launch_separate_epilogue(panel, pointers_at(problem, layers.front(), row, column), sums[0],
                                 sums[1], sums_stride_, stream);
      }
    }
  }

  static constexpr std::int64_t kSumsBytes = 24 << 20;

  void add_matmul(std::size_t layer, std::int64_t m, std::int64_t n,
                  const DeviceDescription& device) {
    LinearProblem plain = sums_of(group().layers()[layer]);
    plain.m = m;
    plain.n = n;
    plain.out = MatrixLayout::of(nullptr, sums_stride_, plain.out_dtype);
    Matmul matmul(plain, device, kWorkspaceBytes - group().layers().size() * sums_bytes_);
    require(matmul.select({}), "cuBLASLt has no algorithm for it");
    scratch_bytes_ = std::max(scratch_bytes_, matmul.workspace_bytes());
    matmuls_.emplace(std::tuple(layer, m, n), matmul);
  }

  static LinearPointers pointers_at(const LinearProblem& p, const LinearPointers& origin,
                                    std::int64_t row, std::int64_t column) {
    const auto move = [](const void* data, std::int64_t elements, DType dtype) -> const void* {
      if (data == nullptr) return nullptr;
      return static_cast<const char*>(data) + elements * size_bytes(dtype);
    };
    const auto rows = [](const MatrixLayout& layout, std::int64_t count) {
      return layout.transposed ? count : count * layout.stride;
    };
    return {move(origin.x, rows(p.x, row), p.dtype),
            move(origin.weight, rows(p.weight, column), p.dtype),
            move(origin.bias, column, p.dtype),
            move(origin.residual, rows(p.residual, row) + column, p.out_dtype),
            const_cast<void*>(move(origin.out, rows(p.out, row) + column, p.out_dtype))};
  }

  std::int64_t panel_m_ = 0;
  std::int64_t panel_n_ = 0;
  std::int64_t sums_stride_ = 0;
  std::size_t sums_bytes_ = 0;  // Of each layer.
  std::size_t scratch_bytes_ = 0;
  // By the layer and the panel's size.
  std::map<std::tuple<std::size_t, std::int64_t, std::int64_t>, Matmul> matmuls_;
};

// A result as wide as its sums needs no panels, whose last waves leave SMs idle. It takes the whole
// product, and the epilogue finishes it there.
class InPlaceLauncher final : public LinearLauncher {
 public:
  InPlaceLauncher(const LinearProblem& problem, const Matmul& sums, bool sums_have_bias,
                  const DeviceDescription& device)
      : problem_(problem), sums_(sums), sums_have_bias_(sums_have_bias) {
    if (problem.has_residual()) staged_.emplace(problem, device);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return std::max(sums_.workspace_bytes(), staged_ ? staged_->workspace_bytes() : 0);
  }

  void launch(const LinearPointers& pointers, void* workspace, cudaStream_t stream) const override {
    if (staged_ && pointers.residual == pointers.out) {
      return staged_->launch(pointers, workspace, stream);
    }
    LinearPointers first{.x = pointers.x, .weight = pointers.weight, .out = pointers.out};
    LinearPointers rest = pointers;
    if (sums_have_bias_) first.bias = std::exchange(rest.bias, nullptr);
    sums_.launch(first, workspace, stream);
    launch_separate_epilogue(problem_, rest, pointers.out, nullptr, problem_.out.stride, stream);
  }

 private:
  LinearProblem problem_;
  Matmul sums_;
  bool sums_have_bias_;
  std::optional<StagedLauncher> staged_;  // For a residual that the sums would overwrite.
};

class OneByOneLauncher final : public GroupLauncher {
 public:
  OneByOneLauncher(const LinearGroup& group,
                   std::vector<std::unique_ptr<const LinearLauncher>> launchers)
      : GroupLauncher(group), launchers_(std::move(launchers)) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    std::size_t bytes = 0;
    for (const auto& launcher : launchers_) bytes = std::max(bytes, launcher->workspace_bytes());
    return bytes;
  }

 private:
  void run(std::span<const LinearPointers> layers, void* workspace,
           cudaStream_t stream) const override {
    for (std::size_t i = 0; i < launchers_.size(); ++i) {
      launchers_[i]->launch(layers[i], workspace, stream);
    }
  }

  std::vector<std::unique_ptr<const LinearLauncher>> launchers_;
};

std::unique_ptr<const LinearLauncher> launcher_for_one_output(const LinearGroup& group,
                                                              const DeviceDescription& device,
                                                              const CublasLtPlan& plan) {
  if (fits_one_call(group)) {
    Matmul matmul(group.first(), device, kWorkspaceBytes);
    if (matmul.select(plan)) return std::make_unique<FusedLauncher>(matmul);
  }
  require(!plan.algorithm, "cuBLASLt does not accept that algorithm for these operands");
  const LinearProblem& problem = group.first();
  if (problem.quantize_x) return make_float8_launcher(problem, device);
  if (is_one_product(group) && is_wide(problem)) {
    // With the bias it is F.linear's own product, for which cuBLASLt may choose a better kernel.
    LinearProblem biased = sums_of(problem);
    biased.bias = problem.bias;
    const bool has_bias = problem.has_bias() && can_fuse(biased);
    Matmul sums(has_bias ? biased : sums_of(problem), device, kWorkspaceBytes);
    if (sums.select({})) return std::make_unique<InPlaceLauncher>(problem, sums, has_bias, device);
  }
  return std::make_unique<StagedLauncher>(group, device);
}

}  // namespace

std::unique_ptr<const LinearLauncher> make_launcher(const LinearGroup& group,
                                                    const DeviceDescription& device,
                                                    const CublasLtPlan& plan) {
  if (group.outputs().size() == 1) return launcher_for_one_output(group, device, plan);
  std::vector<std::unique_ptr<const LinearLauncher>> launchers;
  for (const LinearProblem& layer : group.layers()) {
    launchers.push_back(launcher_for_one_output(layer, device, plan));
  }
  return std::make_unique<OneByOneLauncher>(group, std::move(launchers));
}

std::vector<CublasLtPlan> named_plans(const LinearGroup& group, const DeviceDescription& device) {
  if (!fits_one_call(group)) return {};
  Matmul matmul(group.first(), device, kWorkspaceBytes);
  std::vector<CublasLtPlan> plans = matmul.suggestions();
  std::erase_if(plans, [&](const CublasLtPlan& plan) { return !matmul.select(plan); });
  return plans;
}

}  // namespace torch_ops::cublaslt
