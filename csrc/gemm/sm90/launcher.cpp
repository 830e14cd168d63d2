#include "gemm/sm90/launcher.h"

#include <algorithm>
#include <array>

#include "gemm/repack.h"
#include "gemm/sm90/kernel_table.h"
#include "gemm/sm90/params.h"
#include "torch_ops/core/sm90_config.h"
#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/runtime/driver.h"

namespace torch_ops::sm90 {
namespace {

constexpr std::int64_t kL2Bytes = 50 << 20;

// About what DRAM delivers between one kernel's last load and the next one's first. More than that
// only delays the loads proper.
int prefetch_boxes(const Geometry& geometry, const DeviceDescription& device) {
  if (geometry.weight_piece_bytes > 0) return 0;
  constexpr int kBytesPerSm = 44 * 1024;
  constexpr int kMostBytesPerBlock = 128 * 1024;
  const TileScheduler& tiles = geometry.tiles;
  const int row_patches =
      std::min(tiles.row_patches, device.resident_clusters[tiles.cluster.blocks()]);
  const int blocks = row_patches * tiles.cluster.along_rows * tiles.cluster.split_k;
  const int bytes = std::min(kBytesPerSm * device.sm_count / blocks, kMostBytesPerBlock);
  return ceil_div(bytes, tiles.tile_rows * kBoxRowBytes);
}

// Boxes are 64 columns wide. Elements outside the matrix load as zero and are not stored.
CUtensorMap tensor_map(const void* data, std::int64_t rows, std::int64_t columns,
                       std::int64_t stride, int box_rows) {
  const std::array extent{static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride_bytes = stride * 2;
  const std::array<cuuint32_t, 2> box{kBoxK, static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> every_element{1, 1};
  CUtensorMap map;
  runtime::check(runtime::driver().tensor_map_encode_tiled(
                     &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data),
                     extent.data(), &stride_bytes, box.data(), every_element.data(),
                     CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                 "describe a matrix to TMA");
  return map;
}

// All of the kernel's argument that does not depend on an address.
Params prepare_params(const LinearProblem& problem, const DeviceDescription& device,
                      const Geometry& geometry) {
  const TileScheduler& tiles = geometry.tiles;
  Params params{};
  params.tiles = tiles;
  params.shared = geometry.shared;
  params.split_share = ceil_div(tiles.tile_tokens / kTokenGroup, tiles.cluster.split_k);
  params.prefetch_boxes = prefetch_boxes(geometry, device);
  // What no later tile needs should not push the other operand and the output out of L2. A few
  // readers of one wave are close enough in time to count as one.
  const bool one_wave = tiles.patches() <= device.resident_clusters[tiles.cluster.blocks()];
  params.evict_weight_first = tiles.token_patches == 1 || (one_wave && tiles.token_patches <= 4);
  params.evict_x_first = tiles.row_patches == 1 && problem.m * problem.k * 2 > kL2Bytes;

  EpilogueParams& epilogue = params.epilogue;
  epilogue.residual_stride = problem.residual.stride;
  epilogue.out_stride = problem.out.stride;
  epilogue.activation = problem.activation;
  epilogue.fp32_out = problem.out_dtype == DType::kFloat32;
  epilogue.aligned = problem.n % 8 == 0 && problem.out.has_aligned_rows() &&
                     (!problem.has_residual() || problem.residual.has_aligned_rows());
  // TMA stores pay when there is a next tile to get on with. Their box is a whole slab wide.
  epilogue.tma_store = epilogue.aligned && !epilogue.fp32_out &&
                       tiles.patches() > geometry.clusters && tiles.tile_rows % kSlabRows == 0 &&
                       tiles.cluster.split_k == 1;
  return params;
}

class Launcher final : public LinearLauncher {
 public:
  Launcher(const LinearProblem& problem, const DeviceDescription& device, const Geometry& geometry)
      : params_(prepare_params(problem, device, geometry)),
        problem_(problem),
        geometry_(geometry),
        kernel_(load_kernel(geometry.config, problem.dtype)) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return geometry_.repacked_x_bytes + geometry_.repacked_weight_bytes;
  }

  void launch(const LinearPointers& pointers, void* workspace, cudaStream_t stream) const override {
    Params params = params_;
    if (geometry_.weight_piece_bytes > 0) {
      params.unaligned_weight = {static_cast<const char*>(pointers.weight),
                                 2 * problem_.weight.stride, 2 * problem_.k,
                                 geometry_.weight_piece_bytes};
    } else {
      map_operand(params.weight, pointers.weight, problem_.weight, problem_.n,
                  params.tiles.tile_rows, workspace, stream);
    }
    map_operand(params.x, pointers.x, problem_.x, problem_.m, params.tiles.tile_tokens,
                static_cast<char*>(workspace) + geometry_.repacked_weight_bytes, stream);
    if (params.epilogue.tma_store) map_output(params, pointers.out);
    params.epilogue.bias = pointers.bias;
    params.epilogue.residual = pointers.residual;
    params.epilogue.out = pointers.out;
    launch_kernel(params, stream);
  }

 private:
  // Maps the operand itself if TMA can address it, and else a copy in `spare`.
  void map_operand(Operand& operand, const void* data, const MatrixLayout& layout,
                   std::int64_t rows, int tile_rows, void* spare, cudaStream_t stream) const {
    std::int64_t stride = layout.stride;
    if (!layout.has_aligned_rows()) {
      stride = repacked_stride(problem_);
      repack_rows(data, layout, rows, problem_.k, spare, stride, stream);
      data = spare;
    }
    if (rows >= tile_rows) operand.map = tensor_map(data, rows, problem_.k, stride, tile_rows);
    if (const auto edge_rows = static_cast<int>(rows % tile_rows); edge_rows > 0) {
      operand.edge_map = tensor_map(data, rows, problem_.k, stride, edge_rows);
    }
  }

  void map_output(Params& params, void* out) const {
    const int borrowed = std::min(params.shared.borrowed_tokens, params.tiles.tile_tokens);
    const std::array heights{borrowed, params.tiles.tile_tokens - borrowed};
    for (std::size_t place = 0; place < heights.size(); ++place) {
      if (heights[place] == 0) continue;
      params.out_maps[place] =
          tensor_map(out, problem_.m, problem_.n, problem_.out.stride, heights[place]);
    }
  }

  void launch_kernel(Params& params, cudaStream_t stream) const {
    const auto cluster_blocks = static_cast<unsigned>(geometry_.tiles.cluster.blocks());
    std::array<cudaLaunchAttribute, 2> attributes{};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {cluster_blocks, 1, 1};
    const cudaLaunchConfig_t config{
        dim3(geometry_.clusters * cluster_blocks),
        dim3(kKernelConfigs[geometry_.config].threads(geometry_.weight_piece_bytes > 0)),
        static_cast<std::size_t>(geometry_.shared.total_bytes),
        stream,
        attributes.data(),
        cluster_blocks > 1 ? 2U : 1U};
    void* argument = &params;
    runtime::check(cudaLaunchKernelExC(&config, kernel_, &argument), "launch the Hopper kernel");
  }

  Params params_;
  LinearProblem problem_;
  Geometry geometry_;
  const void* kernel_;
};

}  // namespace

std::unique_ptr<const LinearLauncher> make_launcher(const LinearProblem& problem,
                                                    const DeviceDescription& device,
                                                    const Sm90Plan& plan) {
  Geometry geometry{};
  if (const char* why = lay_out(problem, device, plan, geometry)) fail(why);
  return std::make_unique<Launcher>(problem, device, geometry);
}

}  // namespace torch_ops::sm90
