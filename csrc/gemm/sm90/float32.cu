// A float32 layer for few rows of x, where the time is that of reading the weight.
//
// A block owns 8 weight rows by 8 tokens, and its threads lie side by side along K. So a warp reads
// 512 bytes of a row at a time, and each 16 bytes that a thread loads feed 32 multiplications.
#include "gemm/sm90/float32.h"
#include "torch_ops/core/gemm/sm90/float32_plans.h"
#include "torch_ops/core/gemm/sm90/sizes.h"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/pack.cuh"
#include "torch_ops/device/reduction.cuh"
#include "torch_ops/runtime/launch.h"

namespace torch_ops::sm90::float32 {
namespace {

constexpr int kTileSums = kTileRows * kTileTokens;
constexpr int kHalfRows = kTileRows / 2;
constexpr int kPrefetchedSteps = 1;
using Pack = device::Pack<float>;
constexpr int kPackWidth = device::kPackWidth<float>;

template <class Element>
struct Matrix {
  Element* data;
  std::uint32_t stride_bytes;

  Matrix(auto* first, const MatrixLayout& layout)
      : data(static_cast<Element*>(first)), stride_bytes(layout.stride * sizeof(Element)) {}

  __device__ __forceinline__ Element* at(int row, int column) const {
    return device::advanced(data + column, row, stride_bytes);
  }
};

struct Layer {
  int m;
  int n;
  int k;
  bool is_gated;
  Activation activation;
  Matrix<const float> x;
  Matrix<const float> halves[2];  // Where a tile's first and last rows are from: gate and up.
  const float* bias;
  Matrix<const float> residual;
  Matrix<float> out;

  __host__ __device__ int tile_features() const { return is_gated ? kHalfRows : kTileRows; }
};

// Beyond the layer's edges, a tile reads the last row and token again. Those sums are never stored.
struct Tile {
  const Layer& layer;
  // Blocks that read the same weights run together, so these cross DRAM once.
  int token_tiles = ceil_div(layer.m, kTileTokens);
  int first_token = static_cast<int>(blockIdx.x) % token_tiles * kTileTokens;
  int first_feature = static_cast<int>(blockIdx.x) / token_tiles * layer.tile_features();

  __device__ __forceinline__ const float* weight_at(int row, int k) const {
    const int feature = first_feature + (layer.is_gated ? row % kHalfRows : row);
    return (row < kHalfRows ? layer.halves[0] : layer.halves[1]).at(min(feature, layer.n - 1), k);
  }
  __device__ __forceinline__ const float* x_at(int token, int k) const {
    return layer.x.at(min(first_token + token, layer.m - 1), k);
  }
};

// This thread's share of K, into sums[token][row].
__device__ __forceinline__ void multiply(const Tile& tile, float (&sums)[kTileSums]) {
  const int k_end = tile.layer.k;
  const int step = static_cast<int>(blockDim.x) * kPackWidth;
  // A warp's step is 32 lines of the weight, so each lane prefetches one to L2. DRAM's latency then
  // costs no registers, and the first steps' overlaps the previous kernel.
  const int lane = threadIdx.x % kWarpThreads;
  const float* const prefetched_row = tile.weight_at(lane / 4, 0);
  int prefetched_k = threadIdx.x / kWarpThreads * kWarpK + lane % 4 * (kWarpK / 4);
  const auto prefetch_a_step = [&] {
    if (prefetched_k < k_end) device::prefetch_to_l2(prefetched_row + prefetched_k);
    prefetched_k += step;
  };
  for (int i = 0; i < kPrefetchedSteps; ++i) prefetch_a_step();
  device::wait_for_previous_kernel();
  device::let_next_kernel_start();

#pragma unroll 1
  for (int k = threadIdx.x * kPackWidth; k < k_end; k += step) {
    Pack weights[kTileRows];
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      weights[row] = device::load_once(reinterpret_cast<const Pack*>(tile.weight_at(row, k)));
    }
    prefetch_a_step();
#pragma unroll
    for (int token = 0; token < kTileTokens; ++token) {
      const Pack x = device::load_pack(tile.x_at(token, k));
#pragma unroll
      for (int i = 0; i < kPackWidth * kTileRows; ++i) {
        float& sum = sums[token * kTileRows + i % kTileRows];
        sum = fmaf(x.values[i / kTileRows], weights[i % kTileRows].values[i / kTileRows], sum);
      }
    }
  }
}

// A reduce-scatter: at each distance a lane keeps half of its sums, and sends the others across.
// Lane l ends with the warp's sums 2 l and 2 l + 1 in its first two.
template <int kDistance = kWarpThreads / 2>
__device__ __forceinline__ void add_across_lanes(float (&sums)[kTileSums]) {
  constexpr int kKept = 2 * kDistance;
  const bool keeps_upper = (threadIdx.x & kDistance) != 0;
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    const float lower = sums[i];
    const float upper = sums[i + kKept];
    sums[i] = (keeps_upper ? upper : lower) +
              device::from_opposite_lane(keeps_upper ? lower : upper, kDistance);
  }
  if constexpr (kDistance > 1) add_across_lanes<kDistance / 2>(sums);
}

__device__ __forceinline__ void finish(const Tile& tile, const float (*of_warps)[kTileSums]) {
  const Layer& layer = tile.layer;
  const auto total = [&](int index) {
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / kWarpThreads; ++warp) sum += of_warps[warp][index];
    return sum;
  };
#pragma unroll 1
  for (int index = threadIdx.x; index < kTileSums; index += blockDim.x) {
    const int row = index % kTileRows;
    const int feature = tile.first_feature + row;
    const int token = tile.first_token + index / kTileRows;
    if (row >= layer.tile_features() || feature >= layer.n || token >= layer.m) continue;
    float value = activate(layer.activation, total(index) + (layer.bias ? layer.bias[feature] : 0));
    if (layer.is_gated) value *= total(index + kHalfRows);
    if (layer.residual.data) value += *layer.residual.at(token, feature);
    *layer.out.at(token, feature) = value;
  }
}

__global__ __maxnreg__(168) void few_rows_kernel(const __grid_constant__ Layer layer) {
  __shared__ float of_warps[kMostWarps][kTileSums];
  const Tile tile{layer};
  float sums[kTileSums] = {};
  multiply(tile, sums);
  add_across_lanes(sums);
  float* const own = &of_warps[threadIdx.x / kWarpThreads][threadIdx.x % kWarpThreads * 2];
  own[0] = sums[0];
  own[1] = sums[1];
  __syncthreads();
  finish(tile, of_warps);
}

}  // namespace

void launch(const LinearGroup& group, std::span<const LinearPointers> pointers,
            const Sm90Plan& plan, cudaStream_t stream) {
  for (std::size_t i = 0; i < group.outputs().size(); ++i) {
    const LinearProblem& problem = group.layers()[i];
    const LinearPointers& at = pointers[i];
    const std::size_t up = group.is_gated() ? 1 : i;
    const Layer layer{
        .m = static_cast<int>(problem.m),
        .n = static_cast<int>(problem.n),
        .k = static_cast<int>(problem.k),
        .is_gated = group.is_gated(),
        .activation = problem.activation,
        .x = {at.x, problem.x},
        .halves = {{at.weight, problem.weight}, {pointers[up].weight, group.layers()[up].weight}},
        .bias = static_cast<const float*>(at.bias),
        .residual = {at.residual, problem.residual},
        .out = {at.out, problem.out}};
    const runtime::Grid grid{
        .blocks = ceil_div(problem.n, layer.tile_features()) * ceil_div(problem.m, kTileTokens),
        .threads = dim3(plan.stage_k / kPackWidth)};
    runtime::launch_early(few_rows_kernel, grid, stream, layer);
  }
}

}  // namespace torch_ops::sm90::float32
