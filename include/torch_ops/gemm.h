// The linear layer and the general product without PyTorch. Everything here is thread-safe, acts on
// the current device, does not synchronise, and may be called while the stream is being captured.
//
//   auto linear = prepare_linear(LinearProblem::contiguous(m, n, k, DType::kFloat16), stream);
//   linear->launcher->launch({.x = x, .weight = weight, .out = out}, workspace, stream);
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "torch_ops/core/device_description.h"
#include "torch_ops/core/error.h"
#include "torch_ops/core/gemm/gemm_problem.h"
#include "torch_ops/core/gemm/linear_group.h"
#include "torch_ops/core/gemm/linear_pointers.h"
#include "torch_ops/core/gemm/packed_values.h"
#include "torch_ops/core/gemm/plan.h"
#include "torch_ops/core/gemm/planner.h"
#include "torch_ops/core/gemm/tuned_plans.h"
#include "torch_ops/runtime/device_query.h"

namespace torch_ops {

// One layer or group under one plan, with all the work done that does not need the addresses.
class LinearLauncher {
 public:
  virtual ~LinearLauncher() = default;
  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
  // The workspace is aligned to 256 bytes and need not be initialised.
  virtual void launch(const LinearPointers& pointers, void* workspace,
                      cudaStream_t stream) const = 0;
  // Takes each layer's pointers, in the group's order and, unless it is summed, all with the same
  // x. Only those of its outputs() have an `out`.
  virtual void launch_group(std::span<const LinearPointers> layers, void* workspace,
                            cudaStream_t stream) const {
    require(layers.size() == 1, "expected the pointers of 1 layer, got ", layers.size());
    launch(layers.front(), workspace, stream);
  }
};

struct PreparedLinear {
  PlanChoice choice;
  std::unique_ptr<const LinearLauncher> launcher;
  bool tuned_only_for_other_gpus = false;
};

// Cached. Throws if `plan` is given and cannot run.
std::shared_ptr<const PreparedLinear> prepare_linear(const LinearGroup& group, cudaStream_t stream,
                                                     const std::optional<Plan>& plan = {});

// Our plans, the most promising first, then cuBLASLt's own choice and its other candidates.
std::vector<Plan> linear_plans(const LinearGroup& group, cudaStream_t stream);

// The same for a single layer, which may then be written in braces.
inline std::shared_ptr<const PreparedLinear> prepare_linear(const LinearProblem& layer,
                                                            cudaStream_t stream,
                                                            const std::optional<Plan>& plan = {}) {
  return prepare_linear(LinearGroup(layer), stream, plan);
}
inline std::vector<Plan> linear_plans(const LinearProblem& layer, cudaStream_t stream) {
  return linear_plans(LinearGroup(layer), stream);
}

// From now on these go before the planner's choice where they can run.
void use_tuned_plans(std::vector<TunedPlan> plans);

// Writes a part of a packed weight as a dense matrix, on any GPU.
void launch_unpack(const packed::Unpacking& job, cudaStream_t stream);

// out[row, column] = x[row, order[column]], for contiguous 16-bit matrices. All three are aligned
// to 16 bytes. An index that is out of range stands for the last column.
struct ColumnGather {
  std::int64_t rows;
  int columns;
  const void* x;
  const std::int32_t* order;
  void* out;

  // A row has to fit the shared memory of every GPU.
  static bool takes(std::int64_t columns) {
    return columns > 0 && columns % 8 == 0 && columns <= 32768;
  }
};

void launch_column_gather(const ColumnGather& gather, cudaStream_t stream);

// One general product on cuBLASLt, in the same way.
class GemmLauncher {
 public:
  virtual ~GemmLauncher() = default;
  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
  virtual void launch(const LinearPointers& pointers, GemmFactors factors, void* workspace,
                      cudaStream_t stream) const = 0;
};

// False if it is empty or too large for one call, or if cuBLASLt would round its result twice. The
// plain product into the accumulator's type never is rounded.
bool can_run_gemm(const GemmProblem& problem);

// Cached. Throws unless can_run_gemm.
std::shared_ptr<const GemmLauncher> prepare_gemm(const GemmProblem& problem, cudaStream_t stream);

// out = activation(sums + bias) * factors + residual, on any GPU. Sums and factors have the
// accumulator's dtype and one stride; null stands for zeros and ones. The sums may be `out` itself.
void launch_separate_epilogue(const LinearProblem& problem, const LinearPointers& pointers,
                              const void* sums, const void* factors, std::int64_t sums_stride,
                              cudaStream_t stream);

std::size_t cublaslt_version();

}  // namespace torch_ops
