// Two teams take turns on the tensor cores, so that each tile's epilogue overlaps the next one's
// products. They share one ring, which the producers fill tile after tile as for one team.
//
//   team 0   | multiply tile 0 | store 0 |       | multiply tile 2 | store 2 |
//   team 1                     | multiply tile 1 | store 1 |       | multiply tile 3 | store 3 |
//
// The turn also keeps a team from waiting on a stage a whole lap early, where the barrier's parity
// would let it pass.
#pragma once

#include "gemm/sm90/config.cuh"

namespace torch_ops::sm90 {

__device__ __forceinline__ void wait_for_turn(int team) {
  device::sync_threads(kTurnBarrier + team, 2 * kWarpgroupThreads);
}

__device__ __forceinline__ void pass_turn(int team) {
  device::arrive_at(kTurnBarrier + 1 - team, 2 * kWarpgroupThreads);
}

}  // namespace torch_ops::sm90
