// The operators in terms of grouped_linear and PyTorch's own. None of it waits for the device.
#pragma once

#include "ops/gemm/grouped/call.h"

namespace torch_ops::ops::grouped {

// Each group's end row as the kernels read it: ascending, and within the rows.
Tensor sound_offsets(const Tensor& offsets, const c10::SymInt& rows);

// The pairs of a token and an expert, as rows in the order of their experts. Those with no valid
// expert come last, where no group claims them.
struct SortedPairs {
  Tensor is_valid;    // [T, k]
  Tensor pair_rows;   // [T, k]
  Tensor row_pairs;   // [T k]
  Tensor row_tokens;  // [T k]
  Tensor offsets;     // [E]

  SortedPairs(const Tensor& indices, const c10::SymInt& experts);
};

// The two factors of a gate, from the first product's [rows, 2I] sums, in fp32 or wider.
class Gate {
 public:
  struct Options {
    Activation activation;
    bool is_interleaved;
    std::optional<double> limit;  // Of the clamped gate.

    static Options of(const ExpertsCall& call);
  };

  // `is_differentiable` picks PyTorch's activations, which on the CPU are not batch-invariant.
  Gate(const Options& options, const Tensor& sums, bool is_differentiable);

  [[nodiscard]] Tensor result() const { return activated_ * factor_; }
  [[nodiscard]] Tensor sums_gradient(const Tensor& grad) const;

 private:
  Options options_;
  Tensor gate_;
  Tensor up_;
  Tensor activated_;
  Tensor factor_;
};

// These take checked calls.
Tensor experts_by_parts(const ExpertsCall& call, bool is_differentiable);
std::tuple<Tensor, Tensor> top_experts_by_sorting(const TopExpertsCall& call);

// It unpacks a few columns of all matrices at a time.
Tensor transposed_product(const TransposedCall& call);

}  // namespace torch_ops::ops::grouped
