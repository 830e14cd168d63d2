// One cublasLtMatmul call, described once and launched many times.
#pragma once

#include <cublasLt.h>

#include <vector>

#include "torch_ops/gemm.h"

namespace torch_ops::cublaslt {

inline constexpr std::int64_t kWorkspaceBytes = 32'000'000;

// Whether cuBLASLt's own epilogues compute the problem's, as we define it.
bool can_fuse(const LinearProblem& problem, bool is_scaled = false);

class Matmul {
 public:
  // The problem must be one that can_fuse. Launching needs an algorithm to be selected first.
  // With quantize_x, both operands are matrices of e4m3 codes, and launching needs their scales.
  Matmul(const LinearProblem& problem, const DeviceDescription& device,
         std::size_t max_workspace_bytes, const Batch& batch = {});

  // The algorithms that cuBLASLt suggests, its favourite first.
  [[nodiscard]] std::vector<CublasLtPlan> suggestions() const;

  // Whether cuBLASLt has such an algorithm for this problem. A split of K that would drop terms is
  // lowered until it does not.
  [[nodiscard]] bool select(const CublasLtPlan& plan);

  [[nodiscard]] std::size_t workspace_bytes() const;

  [[nodiscard]] Matmul with_row_scales(const float* of_weight, const float* of_x) const;

  void launch(const LinearPointers& pointers, void* workspace, cudaStream_t stream,
              GemmFactors factors = {}) const;

 private:
  [[nodiscard]] std::vector<cublasLtMatmulHeuristicResult_t> heuristics() const;
  [[nodiscard]] std::vector<cublasLtMatmulHeuristicResult_t> heuristics_within(
      std::size_t bytes) const;
  [[nodiscard]] bool select_named(const CublasLtPlan::Algorithm& fields);
  [[nodiscard]] bool suits_alignment() const;
  void set_row_scales(const float* of_weight, const float* of_x);

  LinearProblem problem_;
  std::size_t max_workspace_bytes_;
  bool has_only_pairs_;  // Of SMs, so that no larger cluster can run.
  cublasLtHandle_t handle_;
  // The opaque forms are plain values: they can be copied and need no destruction. They are
  // mutable only because cuBLASLt's signatures lack const.
  mutable cublasLtMatmulDescOpaque_t operation_{};
  mutable cublasLtMatrixLayoutOpaque_t weight_{};
  mutable cublasLtMatrixLayoutOpaque_t x_{};
  mutable cublasLtMatrixLayoutOpaque_t residual_{};
  mutable cublasLtMatrixLayoutOpaque_t out_{};
  cublasLtMatmulAlgo_t algorithm_{};
  std::size_t workspace_bytes_ = 0;  // cuBLASLt's own.
};

}  // namespace torch_ops::cublaslt
