// A grouped product: x's rows come in groups, and each group has a matrix of its own in a stack of
// weights. Only the device knows the groups' sizes.
#pragma once

#include <cstdint>

namespace torch_ops {

// A gated stack's matrices have a gate row and an up row for each output. This says which rows are
// the gate's.
enum class GateRows : std::uint8_t { kNone, kFirstHalf, kEven };

// gpt-oss's gate is (clamp(up, -limit, limit) + 1) * g * sigmoid(this * g), g = min(gate, limit).
inline constexpr double kClampedGateSteepness = 1.702;

struct WeightStack {
  int groups = 0;
  std::int64_t matrix_stride_bytes = 0;
  std::int64_t bias_stride = 0;
  GateRows gate_rows = GateRows::kNone;
  float gate_limit = 0;  // If positive, gpt-oss's gate replaces the activation.

  bool operator==(const WeightStack&) const = default;
};

// Contiguous int32 or int64 on the device. No value in it causes an access out of bounds.
struct IndexVector {
  const void* data = nullptr;
  bool is_int64 = false;
};

// So few pairs of a token and an expert need no sorting kernel: one warp of each block sorts them.
inline constexpr int kMostUnsortedPairs = 32;

// Which rows belong to which group.
struct Routing {
  // Each group's end row. It counts as at least the one before it, and at most M.
  IndexVector offsets{};
  const std::int32_t* row_tokens = nullptr;  // The row of x that each row reads, if not its own.

  // Or else the group of each of up to kMostUnsortedPairs pairs, which become the rows in an order
  // that follows from these values alone. A pair with no valid group gets no row.
  IndexVector pair_groups{};
  int pairs_per_token = 0;            // If positive, pair p reads row p / pairs_per_token of x.
  std::int32_t* pair_rows = nullptr;  // If given, it receives each pair's row, or -1.

  // The stream's previous kernel is a grouped product that read this routing and did not write it.
  // That one has waited for the routing, so this launch can read it while that one runs.
  bool is_settled = false;
  bool zeroes_unclaimed_rows = false;  // The rows of `out` behind the last group's.
};

}  // namespace torch_ops
