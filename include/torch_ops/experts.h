// What a mixture-of-experts layer needs beside the grouped products of gemm.h. All of it runs on
// any GPU, does not synchronise, and may be captured.
//
// A pair is a token with one of its experts, numbered token by token. The products work on rows,
// which are the pairs in the order of their experts.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "torch_ops/core/gemm/linear_group.h"
#include "torch_ops/core/gemm/linear_pointers.h"

namespace torch_ops {

// Each token's experts, the highest logit first and the lowest index among equals, with their
// softmax weights. All matrices are contiguous.
struct TopExperts {
  static constexpr int kMostExperts = 1024;

  std::int64_t tokens;
  int experts;
  int experts_per_token;
  bool normalizes;  // The softmax is over the chosen experts, not over all.
  DType dtype;      // Not float64.
  const void* logits;
  std::int64_t* indices;
  bool has_float32_weights;  // Or else they have the logits' dtype.
  void* weights;
};

void launch_top_experts(const TopExperts& choice, cudaStream_t stream);

// Makes a Routing of pairs that are too many for the products to sort themselves.
struct PairSort {
  int pairs;
  int pairs_per_token;
  int experts;
  IndexVector pair_experts;
  std::int32_t* offsets;
  std::int32_t* row_tokens;
  std::int32_t* pair_rows;  // -1 for a pair with no valid expert.
};

void launch_pair_sort(const PairSort& sort, cudaStream_t stream);

// out[token] = the sum of weights[pair] * rows[pair_rows[pair]] over its pairs, in their order and
// in fp32, + residual[token]. The matrices are contiguous, 16-bit, aligned to 16 bytes and a
// multiple of 8 wide. It reads pair_rows and the weights while the stream's previous kernel runs,
// which must be a grouped product that wrote neither.
struct WeightedSum {
  std::int64_t tokens;
  int pairs_per_token;
  std::int64_t columns;
  DType dtype;
  const void* rows;
  const std::int32_t* pair_rows;
  bool has_float32_weights;  // Or else they have the rows' dtype.
  const void* weights;
  const void* residual;  // May be null.
  void* out;
};

void launch_weighted_sum(const WeightedSum& sum, cudaStream_t stream);

// A grouped product without a gate, by its offsets, on the CUDA cores: for any dtype, format and
// alignment. It is batch-invariant, and zeroes the unclaimed rows.
void launch_portable_grouped(const LinearGroup& group, const LinearPointers& pointers,
                             cudaStream_t stream);

// out[group] = left[its rows].T @ right[its rows], on the CUDA cores, for contiguous operands.
struct GroupedOuterProduct {
  std::int64_t rows;
  std::int64_t left_columns;
  std::int64_t right_columns;
  int groups;
  DType dtype;
  const void* left;
  const void* right;
  IndexVector offsets;
  void* out;
};

void launch_grouped_outer_product(const GroupedOuterProduct& product, cudaStream_t stream);

}  // namespace torch_ops
