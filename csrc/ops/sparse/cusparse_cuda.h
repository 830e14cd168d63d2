// The sparse products on cuSPARSE.
#pragma once

#include "ops/sparse/call.h"
#include "torch_ops/sparse.h"

namespace torch_ops::ops::sparse {

// Computes `product`, which is the call as our own kernels would take it. Returns false, with
// nothing written, where cuSPARSE cannot be relied on.
bool try_cusparse(const SparseCall& call, sparse::Product product, const Tensor& out);

}  // namespace torch_ops::ops::sparse
