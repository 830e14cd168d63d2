// From index tensors to a pattern and back, on either device.
#include "ops/sparse/pattern.h"

#include <ATen/ops/empty.h>

#include "ops/binding/argument_checks.h"
#include "torch_ops/core/error.h"
#ifdef TORCH_OPS_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>

#include "torch_ops/sparse.h"
#endif

namespace torch_ops::ops::sparse {
namespace {

void check_indices(const char* name, const Tensor& indices) {
  check_index_dtype("CsrMatrix", name, indices.scalar_type());
  TORCH_CHECK(indices.dim() == 1, "CsrMatrix: expected ", name, " to be a vector, got shape ",
              indices.sizes());
}

sparse::Indices as_indices(const Tensor& indices) {
  return {indices.const_data_ptr(), indices.scalar_type() == at::kLong};
}

Findings analyse(const sparse::Csr& csr, const Tensor& memory, [[maybe_unused]] int value_bytes) {
  const auto pattern = sparse::Pattern::at(memory.mutable_data_ptr(), csr.shape);
  if (memory.is_cpu()) return analyse_on_cpu(csr, pattern);
#ifdef TORCH_OPS_WITH_CUDA
  if (memory.is_cuda()) {
    const c10::cuda::CUDAGuard device(memory.device());
    const Tensor findings = at::empty({sizeof(Findings)}, memory.options());
    auto* on_device = static_cast<Findings*>(findings.mutable_data_ptr());
    const auto read = [&] {
      return *static_cast<const Findings*>(findings.cpu().const_data_ptr());
    };
    launch_analysis(csr, pattern, on_device, c10::cuda::getCurrentCUDAStream());
    const Findings first = read();
    if (first.first_bad_column != Findings::kNowhere || !first.traits(csr.shape).is_scattered ||
        !csr.shape.may_have_popular_columns()) {
      return first;
    }
    const Tensor workspace = at::empty({sparse::kPopularityWorkspaceBytes}, memory.options());
    launch_popularity_analysis(pattern, value_bytes, on_device, workspace.mutable_data_ptr(),
                               c10::cuda::getCurrentCUDAStream());
    return read();
  }
#endif
  TORCH_CHECK(false, "CsrMatrix: this build has no kernels for the device ", memory.device());
}

[[noreturn]] void refuse_row_start(const Tensor& crow_indices, std::int64_t row,
                                   const sparse::Shape& shape) {
  const auto start_of = [&](std::int64_t index) {
    return crow_indices[index].item<std::int64_t>();
  };
  std::string expected =
      concat(row == shape.rows ? "" : "at most ", shape.entries, ", the number of entries");
  if (row == 0 && start_of(row) != 0) expected = "0";
  if (row > 0 && row < shape.rows && start_of(row) < start_of(row - 1)) {
    expected = concat("at least ", start_of(row - 1), ", the one before it");
  }
  TORCH_CHECK(false, "CsrMatrix: expected crow_indices[", row, "] to be ", expected, ", got ",
              start_of(row));
}

}  // namespace

sparse::Pattern view_pattern(const char* op, const Tensor& pattern, const sparse::Shape& shape) {
  TORCH_CHECK(
      std::min({shape.rows, shape.columns, shape.entries}) >= 0 && pattern.is_contiguous() &&
          std::cmp_equal(pattern.nbytes(), sparse::Pattern::bytes(shape)) &&
          reinterpret_cast<std::uintptr_t>(pattern.const_data_ptr()) % 16 == 0,
      op, ": expected the pattern of a ", shape.rows, " x ", shape.columns, " CsrMatrix with ",
      shape.entries, " entries, got another tensor of ", pattern.nbytes(), " bytes");
  return sparse::Pattern::at(pattern.const_data_ptr(), shape);
}

std::pair<Tensor, std::int64_t> analyse_csr(const Tensor& crow_indices, const Tensor& col_indices,
                                            std::int64_t rows, std::int64_t columns,
                                            int value_bytes) {
  check_indices("crow_indices", crow_indices);
  check_indices("col_indices", col_indices);
  TORCH_CHECK(crow_indices.device() == col_indices.device(), "CsrMatrix: expected crow_indices on ",
              col_indices.device(), ", got ", crow_indices.device());
  TORCH_CHECK(crow_indices.size(0) == rows + 1, "CsrMatrix: expected ", rows + 1,
              " crow_indices for ", rows, " rows, got ", crow_indices.size(0));

  const Tensor starts = crow_indices.resolve_neg().contiguous();
  const Tensor indices = col_indices.resolve_neg().contiguous();
  const sparse::Shape shape{rows, columns, indices.size(0)};
  Tensor pattern = at::empty({sparse::Pattern::bytes(shape)}, indices.options().dtype(at::kByte));
  const Findings findings =
      analyse({shape, as_indices(starts), as_indices(indices)}, pattern, value_bytes);
  if (findings.first_bad_row_start != Findings::kNowhere) {
    refuse_row_start(starts, static_cast<std::int64_t>(findings.first_bad_row_start), shape);
  }
  const auto entry = static_cast<std::int64_t>(findings.first_bad_column);
  TORCH_CHECK(findings.first_bad_column == Findings::kNowhere, "CsrMatrix: expected col_indices[",
              entry, "] to be in [0, ", columns, "), got ", indices[entry].item<std::int64_t>());
  return {pattern, findings.traits(shape).bits()};
}

std::pair<Tensor, Tensor> decode_pattern(const Tensor& pattern, std::int64_t rows,
                                         std::int64_t columns, std::int64_t entries) {
  const sparse::Pattern view = view_pattern("CsrMatrix", pattern, {rows, columns, entries});
  const Tensor of_rows = at::empty({entries}, pattern.options().dtype(at::kInt));
  const Tensor of_columns = at::empty({entries}, of_rows.options());
  const auto data = [](const Tensor& indices) { return indices.mutable_data_ptr<std::int32_t>(); };
  if (pattern.is_cpu()) decode_on_cpu(view, data(of_rows), data(of_columns));
#ifdef TORCH_OPS_WITH_CUDA
  if (pattern.is_cuda()) {
    const c10::cuda::CUDAGuard device(pattern.device());
    launch_decode(view, data(of_rows), data(of_columns), c10::cuda::getCurrentCUDAStream());
  }
#endif
  return {of_rows, of_columns};
}

}  // namespace torch_ops::ops::sparse
