// Attention for one new token of each sequence. It is bound by reading the caches.
//
//   caches --TMA--> a warp's ring --mma.sync--> the warp's partials --> the block's --> result
//
// The last arrow joins a context's splits: within a cluster, or else in a second kernel.
#include "attention/new_token.cuh"
#include "attention/online_softmax.cuh"
#include "attention/tile_ring.cuh"
#include "torch_ops/device/cluster.cuh"
#include "torch_ops/device/mbarrier.cuh"
#include "torch_ops/runtime/device_query.h"
#include "torch_ops/runtime/handover.h"
#include "torch_ops/runtime/launch.h"
#include "torch_ops/runtime/tensor_map.h"

namespace torch_ops {
namespace attention {
namespace {

struct Params {
  DecodeAttention attention;
  Schedule schedule;
  int queries_per_kv_head;
  void* partials;  // [query][split], for the second kernel.
  CUtensorMap key_map;
  CUtensorMap value_map;
};

// A block's shared memory is this struct, an OfWarp for each warp, and the partials from its
// cluster.
template <class Element, int kHeadSize>
struct alignas(1024) SharedStorage {
  using Ring = TileRing<Element, kHeadSize>;
  union OfWarp {
    char ring[Ring::kSlots * Tile<kHeadSize>::kBytes];
    Partial<kHeadSize> partials[kBlockQueries];
  };

  NewHeads<Element, kHeadSize> new_heads;
  typename Ring::Barriers ring_barriers[kMergeWidth];
  std::uint64_t received_barrier;

  __device__ __forceinline__ OfWarp& of_warp(int warp) {
    return reinterpret_cast<OfWarp*>(this + 1)[warp];
  }
  // [own query][split]
  __device__ __forceinline__ Partial<kHeadSize>* received() {
    return of_warp(blockDim.x / 32).partials;
  }

  static std::size_t bytes(const Schedule& schedule) {
    return sizeof(SharedStorage) + schedule.warps * sizeof(OfWarp) +
           (schedule.merges_in_cluster ? sizeof(OfWarp::partials) : 0);
  }
};

template <class Element, int kHeadSize>
class Block {
  using Ring = TileRing<Element, kHeadSize>;
  using Row = attention::Row<Element, kHeadSize>;
  using Partial = attention::Partial<kHeadSize>;

 public:
  __device__ __forceinline__ Block(const Params& params, SharedStorage<Element, kHeadSize>& shared)
      : params_(params), attention_(params.attention), schedule_(params.schedule), shared_(shared) {
    unsigned index = blockIdx.x;
    const auto take = [&](unsigned count) {
      const int digit = index % count;
      index /= count;
      return digit;
    };
    split_ = take(schedule_.splits);
    earlier_queries_ = take(schedule_.query_groups) * kBlockQueries;
    kv_head_ = take(attention_.kv_heads);
    sequence_ = index;
    first_head_ = kv_head_ * params.queries_per_kv_head + earlier_queries_;
    queries_ = min(params.queries_per_kv_head - earlier_queries_, kBlockQueries);
  }

  // This overlaps the previous kernel, which may still write the length. So the length read here is
  // only a guess, and guides nothing but a prefetch.
  __device__ __forceinline__ void set_up() const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 32) {
      const Split guess = Split::of(attention_, sequence_, split_, schedule_.splits);
      const int tokens = min(guess.end - guess.first, Ring::kSlots / 2 * Ring::token_step());
      for (const CacheHead<Element>& cache : {keys(), values()}) {
        if (tokens <= 0 || cache.cache.token_stride != kHeadSize) continue;
        prefetch_to_l2(cache.token(guess.first), tokens * kHeadSize * sizeof(Element));
      }
    }
    if (schedule_.merges_in_cluster) {
      if (threadIdx.x == 0) {
        mbarrier::initialize(received_barrier(), 1);
        mbarrier::publish_initialization();
        mbarrier::arrive_expecting_bytes(received_barrier(),
                                         own_queries() * schedule_.splits * sizeof(Partial));
      }
      __syncthreads();
      cluster::sync();
    }
#endif
    shared_.new_heads.clear_spare_queries(queries_);
  }

  __device__ __forceinline__ Ring make_ring() const {
    return {shared_address(&shared_.of_warp(warp_)), shared_.ring_barriers[warp_], keys(),
            values()};
  }

  // Leaves each warp's partials in its ring.
  __device__ __forceinline__ void attend(Ring& ring) const {
    const Split split = Split::of(attention_, sequence_, split_, schedule_.splits);
    const bool appends = attention_.new_token.key.data != nullptr;
    const int stored_end = warp_uniform(min(split.end, split.length - appends));
    const int first_token = warp_uniform(split.first) + warp_ * kTileTokens;
    ring.start(first_token, stored_end);
    if (ring.has_requested_all()) let_next_kernel_start();

    auto& heads = shared_.new_heads;
    heads.prepare(attention_, sequence_, kv_head_, first_head_, queries_);
    __syncthreads();
    OnlineSoftmax<Element, kHeadSize> softmax(heads.rows + heads.kFirstQuery, attention_.scale);
#pragma unroll 1
    for (int token = first_token; token < split.end; token += Ring::token_step()) {
      const bool has_new = stored_end < split.end && stored_end - token < kTileTokens;
      const auto front = [&](const Row& new_row, CacheHead<Element> cache) {
        const Tile<kHeadSize> tile = ring.wait_for_front(token);
        if (has_new) append(new_row, tile, stored_end - token, cache.token(stored_end));
        return tile;
      };
      softmax.weigh(front(heads.rows[heads.kKey], keys()), split.end - token);
      ring.refill_with_keys();
      softmax.add(front(heads.rows[heads.kValue], values()));
      ring.refill_with_values();
      if (ring.has_requested_all()) let_next_kernel_start();
    }
    wait_for_async_copies();
    __syncwarp();
    softmax.write_to(shared_.of_warp(warp_).partials);
    __syncthreads();
  }

  __device__ __forceinline__ void merge() const {
    for_each_quad(queries_, [&](int query, int quad) {
      const Quad sum = Quad::merged(quad, blockDim.x / 32, [&](int warp) -> const Partial& {
        return shared_.of_warp(warp).partials[query];
      });
      if (schedule_.splits == 1) return write_result(sum, query, quad);
      if (schedule_.merges_in_cluster) return send(sum, query, quad);
      sum.write_to(
          static_cast<Partial*>(params_.partials)[in_batch(query) * schedule_.splits + split_],
          quad);
    });
#if __CUDA_ARCH__ >= 900
    if (!schedule_.merges_in_cluster) return;
    for_each_quad(own_queries(), [&](int own, int quad) {
      mbarrier::wait(received_barrier(), 0);
      const Quad sum = Quad::merged(quad, schedule_.splits, [&](int split) -> const Partial& {
        return shared_.received()[own * schedule_.splits + split];
      });
      write_result(sum, own * schedule_.splits + split_, quad);
    });
#endif
  }

 private:
  __device__ __forceinline__ CacheHead<Element> keys() const {
    return {attention_.keys, params_.key_map, sequence_, kv_head_};
  }
  __device__ __forceinline__ CacheHead<Element> values() const {
    return {attention_.values, params_.value_map, sequence_, kv_head_};
  }

  // Puts the new token's row into the cache, and into the tile, so that no block has to read it
  // back.
  __device__ __forceinline__ void append(const Row& row, Tile<kHeadSize> tile, int in_tile,
                                         Element* in_cache) const {
    if (const int piece = threadIdx.x % 32; piece < kHeadSize / kPiece) {
      const uint4 words = reinterpret_cast<const uint4*>(row.values)[piece];
      shared_at<uint4>(tile.address(in_tile, piece)) = words;
      if (earlier_queries_ == 0) reinterpret_cast<uint4*>(in_cache)[piece] = words;
    }
    __syncwarp();
  }

  static __device__ __forceinline__ void for_each_quad(int queries, auto visit) {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < queries * Partial::kQuads; i += blockDim.x) {
      visit(i / Partial::kQuads, i % Partial::kQuads);
    }
  }

  // A cluster's blocks take the queries in turns.
  __device__ __forceinline__ int own_queries() const {
    return ceil_div(queries_ - split_, schedule_.splits);
  }

  __device__ __forceinline__ void send([[maybe_unused]] const Quad& sum, [[maybe_unused]] int query,
                                       [[maybe_unused]] int quad) const {
#if __CUDA_ARCH__ >= 900
    const int owner = query & (schedule_.splits - 1);
    const Partial& partial = shared_.received()[query - owner + split_];
    const auto to = [&](const auto& place, float4 four) {
      cluster::send(cluster::in_block(shared_address(&place), owner), &four.x,
                    cluster::in_block(received_barrier(), owner));
    };
    to(partial.weighted_values[quad], sum.weighted_values);
    if (quad == 0) to(partial.normalizer, {sum.normalizer.reference, sum.normalizer.total_weight});
#endif
  }

  __device__ __forceinline__ SharedAddress received_barrier() const {
    return shared_address(&shared_.received_barrier);
  }

  __device__ __forceinline__ std::int64_t in_batch(int query) const {
    return sequence_ * attention_.q_heads + first_head_ + query;
  }

  __device__ __forceinline__ void write_result(const Quad& sum, int query, int quad) const {
    sum.write_result<Element, kHeadSize>(attention_, in_batch(query), first_head_ + query, quad);
  }

  const Params& params_;
  const DecodeAttention& attention_;
  const Schedule& schedule_;
  SharedStorage<Element, kHeadSize>& shared_;
  int warp_ = warp_uniform(threadIdx.x / 32);
  int sequence_;
  int kv_head_;
  int split_;
  int earlier_queries_;  // Of the same cache head, in other blocks.
  int first_head_;
  int queries_;
};

template <class Element, int kHeadSize>
__global__ __launch_bounds__(32 * kMergeWidth, 1) void decode_attention_kernel(
    [[maybe_unused]] const __grid_constant__ Params params) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(1024) char shared[];
  const Block<Element, kHeadSize> block(
      params, *reinterpret_cast<SharedStorage<Element, kHeadSize>*>(shared));
  auto ring = block.make_ring();
  block.set_up();
  wait_for_previous_kernel();
  block.attend(ring);
  block.merge();
#endif
}

// A block takes a query. Each row of its threads merges some splits, and the first then the rows.
template <class Element, int kHeadSize>
__global__ void merge_splits_kernel(const __grid_constant__ Params params) {
  using Partial = attention::Partial<kHeadSize>;
  __shared__ Partial of_rows[kMergeWidth];
  const int splits = params.schedule.splits;
  const int share = ceil_div(splits, kMergeWidth);
  const int quad = threadIdx.x;
  const int first = threadIdx.y * share;
  const auto* partials =
      static_cast<const Partial*>(params.partials) + std::int64_t{blockIdx.x} * splits + first;
  let_next_kernel_start();
  wait_for_previous_kernel();
  Quad::merged(quad, min(share, splits - first), [&](int i) -> const Partial& {
    return partials[i];
  }).write_to(of_rows[threadIdx.y], quad);
  __syncthreads();
  if (threadIdx.y > 0) return;
  Quad::merged(quad, kMergeWidth, [&](int row) -> const Partial& { return of_rows[row]; })
      .template write_result<Element, kHeadSize>(
          params.attention, blockIdx.x,
          blockIdx.x % static_cast<unsigned>(params.attention.q_heads), quad);
}

template <int kHeadSize>
CUtensorMap map_of(const DecodeAttention& attention, const KvCache& cache) {
  constexpr int kColumns = Tile<kHeadSize>::kPanelColumns;
  const auto dimension = [](std::int64_t extent, int box, std::int64_t stride) {
    return runtime::TmaDimension{extent, box, extent > 1 ? 2 * stride : 16};
  };
  return runtime::tensor_map(
      cache.data,
      {{{kColumns, kColumns},
        dimension(attention.capacity, kTileTokens, cache.token_stride),
        dimension(kHeadSize / kColumns, kHeadSize / kColumns, kColumns),
        dimension(attention.kv_heads, 1, cache.head_stride),
        dimension(attention.batch, 1, cache.batch_stride)}},
      kColumns == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
}

template <class Element, int kHeadSize>
void launch(Params& params, cudaStream_t stream) {
  const DecodeAttention& attention = params.attention;
  const Schedule& schedule = params.schedule;
  if (runtime::portable_code_capability() >= 90 && attention.capacity > 0) {
    params.key_map = map_of<kHeadSize>(attention, attention.keys);
    params.value_map = map_of<kHeadSize>(attention, attention.values);
  }
  const auto kernel = decode_attention_kernel<Element, kHeadSize>;
  runtime::allow_all_shared_memory(kernel);
  runtime::launch_early(
      kernel,
      {.blocks = attention.batch * attention.kv_heads * schedule.query_groups * schedule.splits,
       .threads = dim3(32 * schedule.warps),
       .shared_bytes = SharedStorage<Element, kHeadSize>::bytes(schedule),
       .shared_percent = runtime::kSharedPercentForOverlap,
       .cluster_blocks = schedule.merges_in_cluster ? schedule.splits : 1},
      stream, params);
  if (schedule.needs_merge_kernel()) {
    runtime::launch_early(merge_splits_kernel<Element, kHeadSize>,
                          {.blocks = attention.batch * attention.q_heads,
                           .threads = dim3(Partial<kHeadSize>::kQuads, kMergeWidth),
                           .shared_percent = runtime::kSharedPercentForOverlap},
                          stream, params);
  }
}

using Launcher = void (*)(Params&, cudaStream_t);

template <class Element>
Launcher launcher_for(std::int64_t head_size) {
  if (head_size == 64) return launch<Element, 64>;
  if (head_size == 96) return launch<Element, 96>;
  if (head_size == 128) return launch<Element, 128>;
  return head_size == 256 ? launch<Element, 256> : nullptr;
}

Launcher launcher_for(const DecodeAttention& attention) {
  if (attention.dtype == DType::kFloat16) return launcher_for<__half>(attention.head_size);
  return attention.dtype == DType::kBFloat16 ? launcher_for<__nv_bfloat16>(attention.head_size)
                                             : nullptr;
}

bool is_empty(const DecodeAttention& attention) {
  return attention.batch == 0 || attention.q_heads == 0;
}

Schedule schedule_for(const DecodeAttention& attention, cudaStream_t stream) {
  const DeviceDescription& device = describe_device(stream);
  const bool is_hopper = device.sm90_obstacle.empty() &&
                         device.resident_clusters[kMergeWidth] > 0 &&
                         runtime::portable_code_capability() >= 90;
  return Schedule::of(attention, device.sm_count, is_hopper);
}

}  // namespace
}  // namespace attention

const char* decode_attention_obstacle(const DecodeAttention& attention) {
  if (attention::launcher_for(attention) == nullptr) {
    return "the attention kernel takes float16 and bfloat16, with heads of 64, 96, 128 or 256";
  }
  for (const KvCache& cache : {attention.keys, attention.values}) {
    const std::int64_t strides = (attention.batch > 1 ? cache.batch_stride : 0) |
                                 (attention.kv_heads > 1 ? cache.head_stride : 0) |
                                 (attention.capacity > 1 ? cache.token_stride : 0);
    if (strides % 8 != 0 || reinterpret_cast<std::uintptr_t>(cache.data) % 16 != 0) {
      return "the attention kernel needs each token in the caches aligned to 16 bytes";
    }
  }
  constexpr std::int64_t kMostCount = 1 << 30;
  if (attention.capacity > kMostCount || attention.batch * attention.q_heads > kMostCount / 8) {
    return "the attention kernel takes up to 2^30 tokens and 2^27 queries";
  }
  if (runtime::portable_code_capability() < 80) {
    return "the attention kernel needs compute capability 8.0";
  }
  return nullptr;
}

std::size_t decode_attention_workspace_bytes(const DecodeAttention& attention,
                                             cudaStream_t stream) {
  using namespace attention;
  if (is_empty(attention)) return 0;
  const Schedule schedule = schedule_for(attention, stream);
  if (!schedule.needs_merge_kernel()) return 0;
  const std::size_t partial_bytes = attention.head_size * sizeof(float) + sizeof(Normalizer);
  return attention.batch * attention.q_heads * schedule.splits * partial_bytes;
}

void launch_decode_attention(const DecodeAttention& attention, void* workspace,
                             cudaStream_t stream) {
  using namespace attention;
  if (const char* why = decode_attention_obstacle(attention)) fail(why);
  if (is_empty(attention)) return;
  Params params{attention, schedule_for(attention, stream),
                static_cast<int>(attention.q_heads / attention.kv_heads), workspace};
  launcher_for(attention)(params, stream);
  // A short call leaves DRAM idle for most of its time, and a long one while it ends.
  runtime::leave_handover(stream, {.frees_sms_unevenly = true, .idle_dram_us = 4.5});
}

}  // namespace torch_ops
