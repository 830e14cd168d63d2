// The loop over tiles of groups whose sizes lie on the device. A group's rows are divided evenly
// among as few tiles as hold them, and its tiles follow those of the group before it:
//
//                 features ->
//     group 0    0  1  2  3      70 rows in tiles of at most 64: 40 here
//                4  5  6  7      and 30 here
//     group 1                    no rows
//     group 2    8  9 10 11      5 rows
#pragma once

#include "gemm/sm90/parts.cuh"
#include "torch_ops/device/index_vector.cuh"
#include "torch_ops/device/reduction.cuh"

namespace torch_ops::sm90 {

class GroupedScheduler {
 public:
  struct Params {
    Routing routing;
    int groups;
    int entries_per_lane;
    int token_unit;  // Between two widths of the kernel's wgmma.
  };
  static constexpr int kOutputs = 1;
  static constexpr int kTerms = 1;

  static Params describe(const Launch& launch) {
    const Routing& routing = launch.pointers.front().routing;
    const int groups = launch.group.stack().groups;
    require(routing.offsets.data != nullptr || (routing.pair_groups.data != nullptr &&
                                                launch.group.first().m <= kMostUnsortedPairs),
            "expected a routing with offsets, or with the groups of up to ", kMostUnsortedPairs,
            " pairs");
    return {routing, groups, routing.offsets.data != nullptr ? ceil_div(groups, kWarpThreads) : 1,
            kKernels[launch.shape.kernel].widths.step};
  }

  __device__ __forceinline__ GroupedScheduler(const Block& block, const Params& params)
      : block_(block), grid_(block.grid), params_(params), table_(block.storage.group_table()) {}

  // Called by one warp. The block must sync before it calls any of the functions below.
  __device__ __forceinline__ void fill_table() const {
    if (warp_lane() == 0) boundary(0) = {0, 0};
    if (is_unsorted()) {
      sort_pairs();
    } else {
      read_offsets();
    }
    __syncwarp();
  }

  __device__ __forceinline__ bool has_tiles() const { return cluster::index() < tile_count(); }
  __device__ __forceinline__ int claimed_rows() const { return last_boundary().row; }
  __device__ __forceinline__ WorkTile first_tile() const { return tile(cluster::index()); }
  __device__ __forceinline__ Term term_at(int k) const { return {0, k}; }

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
    const int count = tile_count();
    int index = cluster::index();
    do {
      const WorkTile current = tile(index);
      index += cluster::count();
      visit(current, /*is_last=*/index >= count);
    } while (index < count);
  }

  // The row of x that a row of the product reads.
  __device__ __forceinline__ int token_of(int row) const {
    const Routing& routing = params_.routing;
    if (routing.pairs_per_token > 0) return table_.row_tokens[row];
    return routing.row_tokens != nullptr ? __ldcg(routing.row_tokens + row) : row;
  }

 private:
  // Each lane takes one pair. Groups are ordered by their first pairs, and within a group the pairs
  // keep their order.
  __device__ __forceinline__ void sort_pairs() const {
    const Routing& routing = params_.routing;
    const bool exists = warp_lane() < grid_.problem.tokens;
    const int group =
        valid_group(exists ? load_index(routing.pair_groups, warp_lane()) : -1, params_.groups);
    const unsigned peers = __match_any_sync(kAllLanes, group);
    const int leader = __ffs(static_cast<int>(peers)) - 1;
    const int rows = group >= 0 && warp_lane() == leader ? __popc(peers) : 0;
    const int end = warp_prefix_sum(rows);
    boundary(warp_lane() + 1) = {end, warp_prefix_sum(steps_for(rows))};
    table_.entry_groups[warp_lane()] = group;

    const int row =
        __shfl_sync(kAllLanes, end - rows, leader) + __popc(peers & ~(kAllLanes << warp_lane()));
    if (group >= 0 && routing.pairs_per_token > 0) {
      table_.row_tokens[row] = warp_lane() / routing.pairs_per_token;
    }
    if (exists && routing.pair_rows != nullptr && blockIdx.x == 0) {
      routing.pair_rows[warp_lane()] = group >= 0 ? row : -1;
    }
  }

  // Each lane takes a run of neighbouring groups.
  __device__ __forceinline__ void read_offsets() const {
    const int first = warp_lane() * params_.entries_per_lane;
    const int end = first + params_.entries_per_lane;
    int row = 0;
    // Four loads in flight at once, since their latency outweighs all else here.
#pragma unroll 1
    for (int batch = first; batch < end; batch += 4) {
      int offsets[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        offsets[i] = static_cast<int>(load_offset(
            params_.routing.offsets, min(batch + i, params_.groups - 1), grid_.problem.tokens));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (batch + i < end) boundary(batch + i + 1).row = row = max(row, offsets[i]);
      }
    }
    row = __shfl_up_sync(kAllLanes, warp_scan(row, [](int a, int b) { return max(a, b); }), 1);
    if (warp_lane() == 0) row = 0;

    int steps = 0;
#pragma unroll 1
    for (int entry = first; entry < end; ++entry) {
      const int rows = max(boundary(entry + 1).row - row, 0);
      boundary(entry + 1) = {row += rows, steps += steps_for(rows)};
    }
    const int earlier_steps = warp_prefix_sum(steps) - steps;
#pragma unroll 1
    for (int entry = first; entry < end; ++entry) boundary(entry + 1).step += earlier_steps;
  }

  // The whole warp calls it. One vote finds the lane whose run of entries holds the tile, and a
  // second one the entry.
  __device__ __forceinline__ WorkTile tile(int index) const {
    const int step = index / grid_.cluster_tiles.features;
    const int run = params_.entries_per_lane;
    const auto count_before = [&](int end) {
      return __popc(__ballot_sync(kAllLanes, boundary(end).step <= step));
    };
    int entry = run * count_before((warp_lane() + 1) * run);
    entry += count_before(entry + min(warp_lane() + 1, run));

    const GroupBoundary begin = boundary(entry);
    const GroupBoundary end = boundary(entry + 1);
    const int steps = end.step - begin.step;
    const int tokens =
        min(grid_.tile.tokens,
            round_up(ceil_div(end.row - begin.row, steps * grid_.cluster.along_tokens),
                     params_.token_unit));
    const Extent place = grid_.raster(index - begin.step * grid_.cluster_tiles.features, steps);
    const int feature = place.features * grid_.tile.features;
    const int token =
        begin.row + (place.tokens * grid_.cluster.along_tokens + block_.coord().token) * tokens;
    return {.first_feature = feature,
            .features = clipped_size(feature, grid_.tile.features, grid_.problem.features),
            .first_token = token,
            .tokens = warp_uniform(clipped_size(token, tokens, end.row)),
            .group = warp_uniform(is_unsorted() ? table_.entry_groups[entry] : entry)};
  }

  __device__ __forceinline__ int steps_for(int rows) const {
    const int most = grid_.tile.tokens * grid_.cluster.along_tokens;
    return rows <= most ? min(rows, 1) : ceil_div(rows, most);
  }
  __device__ __forceinline__ int tile_count() const {
    return warp_uniform(last_boundary().step) * grid_.cluster_tiles.features;
  }
  __device__ __forceinline__ GroupBoundary last_boundary() const {
    return boundary(kWarpThreads * params_.entries_per_lane);
  }
  __device__ __forceinline__ GroupBoundary& boundary(int index) const {
    return *(SharedPointer<GroupBoundary>{shared_address(table_.boundaries)} + index);
  }
  __device__ __forceinline__ bool is_unsorted() const {
    return params_.routing.offsets.data == nullptr;
  }

  const Block& block_;
  const TileGrid& grid_;
  const Params& params_;
  GroupTable& table_;
};

template <>
struct SchedulerOf<SchedulerKind::kGrouped> {
  using Type = GroupedScheduler;
};

}  // namespace torch_ops::sm90
