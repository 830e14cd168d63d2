// An fp8 weight times quantized x. cuBLASLt cannot read tiled codes, so it gets a row-major copy of
// a slice at a time, which is still in L2 when it does. The workspace is
//
//   | the slice | cuBLASLt's own | quantized x |
#include "gemm/cublaslt/float8_launcher.h"

#include <algorithm>
#include <map>

#include "gemm/cublaslt/matmul.h"
#include "gemm/cublaslt/untile.h"
#include "gemm/group_launcher.h"
#include "gemm/sm90/quantize_x.h"
#include "torch_ops/core/gemm/cublaslt_float8.h"
#include "torch_ops/core/gemm/sm90/quantized_x.h"

namespace torch_ops::cublaslt {
namespace {

class Float8Launcher final : public GroupLauncher {
 public:
  Float8Launcher(const LinearProblem& problem, const DeviceDescription& device)
      : GroupLauncher(problem),
        weight_{problem.weight_format, problem.n, problem.k},
        x_(problem),
        row_bytes_(weight_.k_tiles() * packed::kTileColumns),
        slice_rows_(float8_slice_rows(problem)) {
    for (const std::int64_t rows : {slice_rows_, problem.n % slice_rows_}) {
      if (rows == 0) continue;
      LinearProblem slice = problem;
      slice.n = rows;
      slice.k = row_bytes_;
      slice.weight = {row_bytes_, packed::kTileColumns};
      slice.x = {x_.row_bytes, packed::kTileColumns};
      Matmul matmul(slice, device, kWorkspaceBytes - kFloat8SliceBytes);
      require(matmul.select({}), "cuBLASLt has no algorithm for it");
      scratch_bytes_ = std::max(scratch_bytes_, round_up(matmul.workspace_bytes(), 256));
      matmuls_.emplace(rows, matmul);
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return slice_rows_ * row_bytes_ + scratch_bytes_ + x_.total_bytes;
  }

 private:
  void run(std::span<const LinearPointers> layers, void* workspace,
           cudaStream_t stream) const override {
    const LinearProblem& problem = group().first();
    const LinearPointers& layer = layers.front();
    const auto* weight = static_cast<const char*>(layer.weight);
    const auto* factors = reinterpret_cast<const float*>(weight + weight_.rows_offset());
    char* scratch = static_cast<char*>(workspace) + slice_rows_ * row_bytes_;
    char* x = scratch + scratch_bytes_;
    sm90::quantize_x(layer.x, problem, x, stream);
    for (std::int64_t row = 0; row < problem.n; row += slice_rows_) {
      const std::int64_t rows = std::min(slice_rows_, problem.n - row);
      const std::int64_t offset_bytes = row * size_bytes(problem.dtype);
      launch_untile(weight + row * row_bytes_, rows / packed::kStripRows, weight_.k_tiles(),
                    workspace, stream);
      const LinearPointers slice{.x = x + x_.codes_offset,
                                 .weight = workspace,
                                 .bias = problem.has_bias()
                                             ? static_cast<const char*>(layer.bias) + offset_bytes
                                             : nullptr,
                                 .out = static_cast<char*>(layer.out) + offset_bytes};
      matmuls_.at(rows)
          .with_row_scales(factors + row, reinterpret_cast<const float*>(x))
          .launch(slice, scratch, stream);
    }
  }

  packed::Layout weight_;
  sm90::QuantizedX x_;
  std::int64_t row_bytes_;
  std::int64_t slice_rows_;
  std::size_t scratch_bytes_ = 0;
  std::map<std::int64_t, Matmul> matmuls_;  // By the slice's rows.
};

}  // namespace

std::unique_ptr<const LinearLauncher> make_float8_launcher(const LinearProblem& problem,
                                                           const DeviceDescription& device) {
  return std::make_unique<Float8Launcher>(problem, device);
}

}  // namespace torch_ops::cublaslt
