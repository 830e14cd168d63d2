// Sparse products without PyTorch. Everything here is thread-safe, acts on the current device, does
// not synchronise, and may be called while the stream is being captured.
#pragma once

#include <cuda_runtime_api.h>

#include <complex>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "torch_ops/core/dtype.h"
#include "torch_ops/core/sparse/pattern.h"

namespace torch_ops::sparse {

// Checks the CSR arrays and fills the pattern. `findings` is device memory.
void launch_analysis(const Csr& csr, const Pattern& pattern, Findings* findings,
                     cudaStream_t stream);

// Optional, after an analysis that found nothing bad and if the shape may_have_popular_columns().
// It fills their table for values of this size, and adds to the findings.
inline constexpr std::size_t kPopularityWorkspaceBytes = 9 << 20;
void launch_popularity_analysis(const Pattern& pattern, int value_bytes, Findings* findings,
                                void* workspace, cudaStream_t stream);

// Writes each entry's row and column.
void launch_decode(const Pattern& pattern, std::int32_t* rows, std::int32_t* columns,
                   cudaStream_t stream);

struct ValueType {
  DType part = DType::kFloat32;
  bool is_complex = false;  // With parts of float32 or float64.

  [[nodiscard]] int bytes() const { return size_bytes(part) * (is_complex ? 2 : 1); }
  [[nodiscard]] ValueType of_sums() const { return {accumulator_dtype(part), is_complex}; }
};

// A row's elements are adjacent. A vector is a matrix of one column.
template <class Void>
struct DenseRows {
  Void* data = nullptr;
  std::int64_t stride = 0;
};

// out = alpha * A @ x + beta * y, in fp32 or fp64 and rounded once.
struct Product {
  static constexpr std::int64_t kMaxXStrideBytes = (std::int64_t{1} << 32) - 1;

  Pattern pattern;
  Traits traits;
  ValueType type;
  const void* values = nullptr;  // Aligned to 16 bytes.
  bool conjugate = false;        // Of the values.
  std::int64_t width = 1;        // Of x, y and out.
  DenseRows<const void> x;
  DenseRows<const void> y;  // Left as it is, there is no y.
  DenseRows<void> out;      // It may be y, and overlaps nothing else.
  std::complex<double> alpha = 1;
  std::complex<double> beta = 1;
};

std::size_t workspace_bytes(const Product& product);

// The workspace is aligned to 16 bytes and need not be initialised.
void launch_product(const Product& product, void* workspace, cudaStream_t stream);

// out[entry] = left[row] . right[column], unrounded: the gradient of a product's values.
struct SampledProduct {
  Pattern pattern;
  ValueType type;
  std::int64_t width = 1;
  DenseRows<const void> left;
  DenseRows<const void> right;
  void* out = nullptr;  // Of type.of_sums().
};

void launch_sampled_product(const SampledProduct& product, cudaStream_t stream);

// cuSPARSE's descriptors for a product of one shape, and what it has preprocessed in its buffer.
// That buffer is scratch space too, so a plan's launches must not overlap on the GPU.
class CusparsePlan {
 public:
  // The CSR arrays have one index type, and no row repeats a column. `out` is contiguous, has the
  // sums' type and already holds y; x and out are aligned to 16 bytes; nothing is conjugated.
  static std::unique_ptr<CusparsePlan> make(const Csr& csr, const Product& product);

  virtual ~CusparsePlan() = default;
  [[nodiscard]] virtual std::size_t buffer_bytes() const = 0;
  // Optional. The launches that follow must then be given the same buffer.
  virtual void preprocess(void* buffer, cudaStream_t stream) = 0;
  // The product may differ from the first in its addresses and factors.
  virtual void launch(const Product& product, void* buffer, cudaStream_t stream) = 0;
};

}  // namespace torch_ops::sparse
