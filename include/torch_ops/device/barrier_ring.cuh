// The barriers of a ring buffer of stages between producers and consumers: a full and an empty
// mbarrier for each. A slot is a stage's index in the ring.
#pragma once

#include "torch_ops/device/cluster.cuh"
#include "torch_ops/device/mbarrier.cuh"

namespace torch_ops::device {

struct RingCursor {
  int slot = 0;
  int lap_parity = 0;

  __device__ __forceinline__ void advance(int slots) {
    if (++slot == slots) {
      slot = 0;
      lap_parity ^= 1;
    }
  }

  __device__ __forceinline__ void skip(int steps, int slots) {
    const int laps = (slot + steps) / slots;
    slot += steps - laps * slots;
    lap_parity ^= laps & 1;
  }
};

class BarrierRing {
 public:
  __device__ __forceinline__ explicit BarrierRing(SharedAddress barriers) : barriers_(barriers) {}

  __device__ __forceinline__ void initialize(int slots, int full_arrivals,
                                             int empty_arrivals) const {
#pragma unroll 1
    for (int slot = 0; slot < slots; ++slot) {
      mbarrier::initialize(full(slot), full_arrivals);
      mbarrier::initialize(empty(slot), empty_arrivals);
    }
  }

  // Passes at once on the first lap.
  __device__ __forceinline__ void wait_until_empty(RingCursor cursor) const {
    mbarrier::wait(empty(cursor.slot), cursor.lap_parity ^ 1);
  }

  __device__ __forceinline__ void wait_until_full(RingCursor cursor) const {
    mbarrier::wait(full(cursor.slot), cursor.lap_parity);
  }

  // Where each producer announces its bytes, and its loads report them.
  __device__ __forceinline__ SharedAddress full(int slot) const { return barriers_ + 16 * slot; }

  // The ring of any block of the cluster, this one included. Only release_if() works on it.
  __device__ __forceinline__ BarrierRing in_block(int rank) const {
    return BarrierRing(cluster::in_block(barriers_, rank));
  }

  __device__ __forceinline__ void release_if(bool condition, int slot) const {
    mbarrier::arrive_if(condition, empty(slot));
  }

 private:
  __device__ __forceinline__ SharedAddress empty(int slot) const { return full(slot) + 8; }

  SharedAddress barriers_;
};

}  // namespace torch_ops::device
