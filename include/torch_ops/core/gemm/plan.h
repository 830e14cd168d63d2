// How a product is computed, and the name under which that choice is shown, forced and stored.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "torch_ops/core/gemm/cluster_shape.h"

namespace torch_ops {

// "sm90_48x16x128_cluster2x1_split1_half". Every field describes the work, not this release's
// kernels, so a stored name keeps its meaning.
struct Sm90Plan {
  int rows = 0;     // Weight rows (features) of a tile; if it is gated, of each weight.
  int tokens = 0;   // Rows of x in a tile.
  int stage_k = 0;  // K of one stage.
  ClusterShape cluster;
  // "half": a block takes one tile and half an SM, so the next one starts beside it.
  // "full": a block has its SM to itself and loops over tiles.
  bool half_sm = false;
  // "pingpong": as "full", but two warpgroups take turns with the tiles. One stores its tile while
  // the other multiplies the next.
  bool ping_pong = false;

  bool operator==(const Sm90Plan&) const = default;
};

// "cublaslt" for cuBLASLt's own choice, or "cublaslt_66_23_35_1_0_0_2_0_3" for one algorithm: its
// id, tile, stages, split, reduction, swizzle, custom option, inner shape and cluster shape.
struct CublasLtPlan {
  using Algorithm = std::array<std::uint32_t, 9>;
  std::optional<Algorithm> algorithm;

  bool operator==(const CublasLtPlan&) const = default;
};

using Plan = std::variant<CublasLtPlan, Sm90Plan>;

std::string plan_name(const Plan& plan);

// The inverse of plan_name; throws for any other text.
Plan parse_plan(std::string_view name);

}  // namespace torch_ops
