// Typed views of a block's shared memory. storage_layout.h has the drawing.
#pragma once

#include <cstddef>

#include "torch_ops/core/gemm/sm90/group_table.h"
#include "torch_ops/core/gemm/sm90/storage_layout.h"
#include "torch_ops/device/barrier_ring.cuh"
#include "torch_ops/device/shared_memory.cuh"
#include "torch_ops/device/wgmma.cuh"

namespace torch_ops::sm90 {

using namespace device;

struct SwizzledRow {
  unsigned char bytes[kSwizzleRowBytes];
};

// One k-tile of a stage. It steps its wgmma descriptor beside its address, since making one anew
// would lengthen the innermost loop. The compiler drops whichever a caller does not use.
class KTile {
 public:
  __device__ __forceinline__ KTile(SharedAddress start, const RingLayout& layout)
      : layout_(layout), start_(start), descriptor_(start) {}

  __device__ __forceinline__ SharedAddress start() const { return start_; }
  __device__ __forceinline__ SharedAddress weight(int index) const {
    return start_ + index * layout_.weight_bytes;
  }
  __device__ __forceinline__ SharedAddress x() const { return start_ + layout_.x_offset; }

  __device__ __forceinline__ wgmma::Descriptor start_operand() const { return descriptor_; }
  __device__ __forceinline__ wgmma::Descriptor weight_operand(int index) const {
    return descriptor_.plus_bytes(index * layout_.weight_bytes);
  }
  __device__ __forceinline__ wgmma::Descriptor x_operand() const {
    return descriptor_.plus_bytes(layout_.x_offset);
  }

  __device__ __forceinline__ void advance(int k_tiles = 1) {
    start_ += k_tiles * layout_.k_tile_bytes;
    descriptor_ = descriptor_.plus_bytes(k_tiles * layout_.k_tile_bytes);
  }
  __device__ __forceinline__ KTile operator+(int k_tiles) const {
    return {start_ + k_tiles * layout_.k_tile_bytes, layout_};
  }

 private:
  const RingLayout& layout_;
  SharedAddress start_;
  wgmma::Descriptor descriptor_;
};

class SharedStorage {
 public:
  __device__ __forceinline__ SharedStorage(const void* memory, const StorageLayout& layout)
      : layout_(layout), start_(shared_address(memory)) {}

  __device__ __forceinline__ const StorageLayout& layout() const { return layout_; }

  // Its first k-tile.
  __device__ __forceinline__ KTile stage(int slot) const {
    return {stage_address(slot), layout_.ring};
  }
  __device__ __forceinline__ BarrierRing stage_barriers() const {
    return BarrierRing(start_ + layout_.barriers_offset + offsetof(Barriers, stages));
  }

  __device__ __forceinline__ GroupTable& group_table() const {
    return shared_at<GroupTable>(start_ + layout_.barriers_offset + sizeof(Barriers));
  }

  __device__ __forceinline__ SharedPointer<PartialFragment> partials() const {
    return {start_ + layout_.partials.offset};
  }
  __device__ __forceinline__ SharedAddress partials_barrier() const {
    return start_ + layout_.barriers_offset + offsetof(Barriers, partials);
  }

  __device__ __forceinline__ SharedPointer<SwizzledRow> output_buffer() const {
    return {start_ + layout_.output_buffer.offset};
  }
  __device__ __forceinline__ SharedPointer<SwizzledRow> borrowed_output_buffer(int slot) const {
    return {stage_address(slot)};
  }

 private:
  __device__ __forceinline__ SharedAddress stage_address(int slot) const {
    return start_ + slot * layout_.ring.stage_bytes;
  }

  const StorageLayout& layout_;
  SharedAddress start_;
};

}  // namespace torch_ops::sm90
