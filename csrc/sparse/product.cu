// A product is one kernel over the tiles, and if any row is split, one that closes those rows.
#include <algorithm>
#include <bit>

#include "sparse/close_rows.cuh"
#include "sparse/scattered_spmv.cuh"
#include "sparse/spmm.cuh"
#include "sparse/spmv.cuh"
#include "torch_ops/core/error.h"
#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops::sparse {
namespace {

int lanes_for(std::int64_t items) {
  return std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(items, 32));
}

template <class T>
bool moves_in_packs(const Operands<T>& operands) {
  const auto is_aligned = [](const auto& rows) {
    return is_pack_aligned(rows.data) && rows.stride % kPackWidth<T> == 0;
  };
  return operands.width % kPackWidth<T> == 0 && is_pack_aligned(operands.x) &&
         operands.x_stride_bytes % kPackBytes == 0 && is_aligned(operands.y) &&
         is_aligned(operands.out);
}

// A tile of short rows is shared among blocks. Else the rows that the whole GPU is on would outgrow
// L2, and neighbouring tiles would each get the same rows of x from DRAM.
int part_bits_for(const Shape& shape, std::int64_t panel_bytes) {
  constexpr std::int64_t kMostPartBytes = 40'000;
  const std::uint64_t parts = ceil_div(shape.rows * panel_bytes / shape.tiles(), kMostPartBytes);
  return std::countr_zero(std::bit_ceil(parts));
}

template <class T, int kWidth, int kPacks = 1>
void launch_spmm_tiles(const Operands<T>& operands, cudaStream_t stream) {
  const Shape& shape = operands.pattern.shape;
  const unsigned lanes = lanes_for(ceil_div(operands.width, kWidth * kPacks));
  const SpmmGrid grid{std::countr_zero(lanes),
                      part_bits_for(shape, lanes * kWidth * kPacks * sizeof(T)),
                      static_cast<unsigned>(shape.tiles())};
  const std::int64_t panels = ceil_div(operands.width, lanes * kWidth * kPacks);
  runtime::launch_early(spmm_kernel<T, kWidth, kPacks>,
                        {panels * grid.tiles << grid.part_bits, kSpmmThreads}, stream, operands,
                        grid);
}

// Where x's rows do not move in packs, a lane still takes several elements of each. They share the
// work on an entry.
template <class T>
inline constexpr int kMostLaneElements = kIsComplex<T> ? 1 : std::min<int>(4, kPackWidth<T>);

// kMostLaneElements, or one less if that leaves fewer lanes idle. A narrow x gets fewer, or it
// would keep too few lanes busy.
template <class T>
int elements_for_each_lane(std::int64_t width) {
  if (width <= 8) return width > 4 && kMostLaneElements<T> > 2 ? 2 : 1;
  const auto padded = [&](int each) {
    return round_up(width, each * lanes_for(ceil_div(width, each)));
  };
  int best = kMostLaneElements<T>;
  if (best > 2 && padded(best - 1) < padded(best)) --best;
  return best;
}

template <class T, int kElements = kMostLaneElements<T>>
void launch_spmm_by_elements(const Operands<T>& operands, int elements, cudaStream_t stream) {
  if constexpr (kElements > 1) {
    if (elements < kElements) {
      return launch_spmm_by_elements<T, kElements - 1>(operands, elements, stream);
    }
  }
  launch_spmm_tiles<T, 1, kElements>(operands, stream);
}

template <class T>
void launch_scattered_spmv(const Operands<T>& operands, PopularX<T> popular, cudaStream_t stream) {
  const auto kernel = scattered_spmv_kernel<T>;
  const std::int64_t tiles = operands.pattern.shape.tiles();
  const int sms = runtime::sm_count(stream);
  const auto shared_bytes = [&](int teams) {
    return teams * sizeof(TeamStorage<T>) + popular.places * sizeof(T);
  };
  const std::size_t most_bytes = runtime::allow_all_shared_memory(kernel);
  if (shared_bytes(kMaxTeams<T>) > most_bytes) popular.places = 0;
  if (popular.places > 0) {
    runtime::launch_early(gather_popular_kernel<T>, {ceil_div(popular.places, 256), 256}, stream,
                          operands, popular);
    runtime::launch_early(kernel,
                          {sms, dim3(kSpmvThreads, kMaxTeams<T>), shared_bytes(kMaxTeams<T>)},
                          stream, operands, popular, tiles, kMaxTeams<T>);
    return;
  }
  constexpr std::size_t kSmBytes = (sizeof(T) <= 4 ? 64 : 96) << 10;  // Just what its teams need.
  const int shared_percent = 100 * std::min(kSmBytes, most_bytes) / most_bytes;
  // Four teams on complex doubles would not fit Turing's 64 KiB.
  const int most_teams = std::min<std::size_t>(4, most_bytes / sizeof(TeamStorage<T>));
  const int teams = std::clamp<std::int64_t>(tiles / sms, 1, most_teams);
  const int run_tiles = teams * std::clamp<std::int64_t>(tiles / (64 * sms), 1, 4);
  runtime::launch_early(
      kernel,
      {ceil_div(tiles, run_tiles), dim3(kSpmvThreads, teams), shared_bytes(teams), shared_percent},
      stream, operands, popular, tiles, run_tiles);
}

template <class T>
void launch_spmv(const Operands<T>& operands, Traits traits, PopularX<T> popular,
                 cudaStream_t stream) {
  const std::int64_t tiles = operands.pattern.shape.tiles();
  if (traits.is_scattered) {
    launch_scattered_spmv(operands, popular, stream);
  } else {
    runtime::launch_early(spmv_kernel<T>, {tiles, kSpmvThreads}, stream, operands);
  }
  if (!traits.has_split_rows) return;
  runtime::launch_early(close_vector_rows_kernel<T>,
                        {ceil_div(tiles, 32 * kClosingWarps), 32 * kClosingWarps}, stream,
                        operands);
}

template <class T>
void launch_spmm(const Operands<T>& operands, Traits traits, cudaStream_t stream) {
  if (moves_in_packs(operands)) {
    launch_spmm_tiles<T, kPackWidth<T>>(operands, stream);
  } else {
    launch_spmm_by_elements(operands, elements_for_each_lane<T>(operands.width), stream);
  }
  if (!traits.has_split_rows) return;
  const int lanes = lanes_for(operands.width);
  const std::int64_t panels = ceil_div(operands.width, lanes);
  const std::int64_t blocks = ceil_div(operands.pattern.shape.tiles(), kClosingWarps) * panels;
  runtime::launch_early(close_rows_kernel<T>, {blocks, 32 * kClosingWarps}, stream, operands, lanes,
                        panels);
}

// The workspace holds the popular columns' x, and then the split rows' pieces.
std::size_t popular_bytes(const Product& product) {
  return product.width == 1 ? product.traits.popular_places * product.type.bytes() : 0;
}

}  // namespace

std::size_t workspace_bytes(const Product& product) {
  const std::int64_t pieces = product.traits.has_split_rows ? 2 * product.pattern.shape.tiles() : 0;
  return popular_bytes(product) + pieces * product.width * product.type.of_sums().bytes();
}

void launch_product(const Product& product, void* workspace, cudaStream_t stream) {
  if (product.pattern.shape.rows == 0 || product.width == 0) return;
  require(product.x.stride * product.type.bytes() <= Product::kMaxXStrideBytes,
          "expected the rows of x to be less than 4 GiB apart");
  with_value_type(product.type, [&]<class T>(T) {
    const Operands<T> operands(product,
                               static_cast<std::byte*>(workspace) + popular_bytes(product));
    if (product.width > 1) return launch_spmm(operands, product.traits, stream);
    launch_spmv(operands, product.traits,
                {static_cast<T*>(workspace), product.traits.popular_places}, stream);
  });
}

}  // namespace torch_ops::sparse
