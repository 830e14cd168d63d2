#include "gemm/sm90/launcher.h"

#include <algorithm>
#include <array>

#include "gemm/group_launcher.h"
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
  // The gated decode kernel gains 1% from as much for each of its weights.
  const KernelConfig& config = kKernelConfigs[geometry.config];
  const int shares = config.max_tokens <= 32 ? config.weights() : 1;
  const int bytes = std::min(shares * kBytesPerSm * device.sm_count / blocks, kMostBytesPerBlock);
  return ceil_div(bytes, geometry.shared.x_offset);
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
Settings prepare_settings(const LinearGroup& group, const DeviceDescription& device,
                          const Geometry& geometry) {
  const LinearProblem& problem = group.first();
  const TileScheduler& tiles = geometry.tiles;
  Settings settings{};
  settings.tiles = tiles;
  settings.shared = geometry.shared;
  settings.split_share = ceil_div(tiles.tile_tokens / kTokenGroup, tiles.cluster.split_k);
  settings.prefetch_boxes = prefetch_boxes(geometry, device);
  // What no later tile needs should not push the other operand and the output out of L2. A few
  // readers of one wave are close enough in time to count as one.
  const bool one_wave = tiles.patches() <= device.resident_clusters[tiles.cluster.blocks()];
  settings.evict_weight_first = tiles.token_patches == 1 || (one_wave && tiles.token_patches <= 4);
  settings.evict_x_first = tiles.row_patches == 1 && problem.m * problem.k * 2 > kL2Bytes;
  settings.weight_piece_bytes = geometry.weight_piece_bytes;
  settings.unaligned_weights.row_bytes = 2 * problem.k;

  EpilogueParams& epilogue = settings.epilogue;
  epilogue.residual_stride = problem.residual.stride;
  epilogue.activation = problem.activation;
  epilogue.fp32_out = problem.out_dtype == DType::kFloat32;
  epilogue.aligned = std::ranges::all_of(group.outputs(), [](const LinearProblem& layer) {
    return layer.n % 8 == 0 && layer.out.has_aligned_rows() &&
           (!layer.has_residual() || layer.residual.has_aligned_rows());
  });
  // TMA stores pay when there is a next tile to get on with. Their box is a whole slab wide.
  epilogue.tma_store = epilogue.aligned && !epilogue.fp32_out &&
                       tiles.patches() > geometry.clusters && tiles.tile_rows % kSlabRows == 0 &&
                       tiles.cluster.split_k == 1;
  return settings;
}

class Launcher final : public GroupLauncher {
 public:
  Launcher(const LinearGroup& group, const DeviceDescription& device, const Geometry& geometry)
      : GroupLauncher(group),
        settings_(prepare_settings(group, device, geometry)),
        geometry_(geometry),
        kernel_(load_kernel(geometry.config, group.first().dtype, group.outputs().size() > 1)) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return geometry_.repacked_x_bytes + geometry_.repacked_weight_bytes;
  }

 private:
  void run(std::span<const LinearPointers> layers, void* workspace,
           cudaStream_t stream) const override {
    Params<kMaxLayers> params{settings_, {}, {}};
    auto* spare = static_cast<char*>(workspace);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const LinearProblem& layer = group().layers()[i];
      if (geometry_.weight_piece_bytes > 0) {
        params.unaligned_weights.data[i] = static_cast<const char*>(layers[i].weight);
        params.unaligned_weights.stride_bytes[i] = 2 * layer.weight.stride;
      } else {
        map_operand(params.layers[i].weight, layers[i].weight, layer.weight, layer.n,
                    params.tiles.tile_rows, spare, stream);
      }
      if (i >= group().outputs().size()) continue;
      params.epilogue.outputs[i] = {layers[i].bias, layers[i].out, layer.out.stride};
      if (params.epilogue.tma_store) map_output(params.layers[i], layer, layers[i].out);
    }
    map_operand(params.x, layers.front().x, group().first().x, group().first().m,
                params.tiles.tile_tokens, spare, stream);
    params.epilogue.residual = layers.front().residual;
    launch_kernel(params, stream);
  }

  // Maps the operand itself if TMA can address it, and else a copy, taken off the start of `spare`.
  void map_operand(Operand& operand, const void* data, const MatrixLayout& layout,
                   std::int64_t rows, int tile_rows, char*& spare, cudaStream_t stream) const {
    const std::int64_t k = group().first().k;
    std::int64_t stride = layout.stride;
    if (!layout.has_aligned_rows()) {
      stride = repacked_stride(group().first());
      repack_rows(data, layout, rows, k, spare, stride, stream);
      data = spare;
      spare += 2 * rows * stride;
    }
    if (rows >= tile_rows) operand.map = tensor_map(data, rows, k, stride, tile_rows);
    if (const auto edge_rows = static_cast<int>(rows % tile_rows); edge_rows > 0) {
      operand.edge_map = tensor_map(data, rows, k, stride, edge_rows);
    }
  }

  void map_output(LayerMaps& maps, const LinearProblem& layer, void* out) const {
    const int borrowed = std::min(settings_.shared.borrowed_tokens, settings_.tiles.tile_tokens);
    const std::array heights{borrowed, settings_.tiles.tile_tokens - borrowed};
    for (std::size_t place = 0; place < heights.size(); ++place) {
      if (heights[place] == 0) continue;
      maps.out[place] = tensor_map(out, layer.m, layer.n, layer.out.stride, heights[place]);
    }
  }

  void launch_kernel(Params<kMaxLayers>& params, cudaStream_t stream) const {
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

  Settings settings_;
  Geometry geometry_;
  const void* kernel_;
};

}  // namespace

std::unique_ptr<const LinearLauncher> make_launcher(const LinearGroup& group,
                                                    const DeviceDescription& device,
                                                    const Sm90Plan& plan) {
  Geometry geometry{};
  if (const char* why = lay_out(group, device, plan, geometry)) fail(why);
  return std::make_unique<Launcher>(group, device, geometry);
}

}  // namespace torch_ops::sm90
