#include "torch_ops/core/gemm/sm90/cost_model.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "torch_ops/core/gemm/sm90/packed_costs.h"

namespace torch_ops::sm90 {
namespace {

constexpr double kTokenMb = kSwizzleRowBytes * 1e-6;  // Of x, for one k-tile.
// An x this small is still in L2 from the kernel that wrote it.
constexpr double kResidentXMb = 20;
// Measured rather than fitted, since the sweep has aligned operands only.
constexpr double kCopierUsPerMb = 60;
constexpr double kRepackUsPerByte = 0.68e-6;

double soft_max(double norm, std::initializer_list<double> times) {
  const double longest = std::max(times);
  double sum = 0;
  for (const double time : times) {
    if (time > 0.4 * longest) sum += std::pow(time / longest, norm);
  }
  return longest * std::pow(sum, 1 / norm);
}

// The mainloop's instructions for one strip and k-tile, counted in the bfloat16 disassembly.
double decoding_instructions(const WeightFormat& format) {
  if (format.group_scale == GroupScale::kFloat32) return 128;
  switch (format.encoding) {
    case WeightEncoding::kFloat8:
      return 82;
    case WeightEncoding::kMxFloat4:
      return 87;
    case WeightEncoding::kInt4:
      return format.has_zero_points ? 84 : 62;
    default:
      return 56;
  }
}

// Amounts are those of one block for one tile, unless they say otherwise.
class Estimate {
 public:
  Estimate(const CostModel& model, const DeviceDescription& device, const LaunchShape& shape)
      : model_(model),
        shape_(shape),
        grid_(shape.grid),
        cluster_(grid_.cluster),
        sm_count_(device.sm_count),
        resident_(device.resident_clusters[cluster_.blocks()]),
        dram_slowness_(DeviceRates{}.dram_bytes_per_us / device.rates.dram_bytes_per_us),
        tensor_us_per_token_(model.tensor_us_per_token * DeviceRates{}.flop_per_sm_us /
                             device.rates.flop_per_sm_us) {}

  [[nodiscard]] double total_us() const {
    const int full_waves = grid_.cluster_tile_count() / wave_;
    const int rest = grid_.cluster_tile_count() % wave_;
    double us = (full_waves > 0 ? full_waves * wave_us(wave_) : 0) + (rest > 0 ? wave_us(rest) : 0);
    const double occupancy = std::min(1.0, all_blocks_ / sm_count_);
    if (shares_sm_) {
      us *= 1 + occupancy * crowding();
    } else {
      us += occupancy * model_.exclusive_sm_us;
    }
    const double gflop = 2e-9 * k_tiles_ * kTileK * mma_tiles_ * kMmaFeatures * tokens_;
    us += all_blocks_ * (model_.drag_us_per_gflop * gflop + model_.drag_us_per_l2_mb * l2_mb_);
    return us + ends_us();
  }

 private:
  [[nodiscard]] double crowding() const {
    if (cluster_.blocks() == 1) return model_.lone_crowding;
    return model_.crowding + (cluster_.blocks() % 2 == 1 ? model_.odd_crowding : 0) +
           (cluster_.along_tokens > 1 ? model_.token_pair_crowding : 0) +
           (one_wave_ ? 0 : model_.wave_crowding);
  }

  [[nodiscard]] double wave_us(int clusters) const {
    const double blocks = clusters * cluster_.blocks();
    const bool doubled = clusters > resident_;
    const double load = blocks > sm_count_ ? 2 : 1 + (doubled ? model_.doubling : 0);
    // A TPC is two SMs behind one port. Without clusters, each TPC gets one block before any gets
    // two.
    const double tpc_load = cluster_.blocks() == 1 && 2 * blocks <= sm_count_ ? 1 : 2 * load;
    const double issued_mb = weight_mb_ / cluster_.along_tokens + x_mb_ / cluster_.along_features();
    const int stages = shape_.storage.ring.stages;
    const double copier_us = shape_.weight_piece_bytes > 0 ? weight_mb_ * kCopierUsPerMb : 0;
    const double latency_us =
        fills_ <= stages
            ? 0
            : (fills_ * model_.load_latency_us + model_.slot_use * compute_us()) / stages;
    const double idle_share = std::max(0.0, 1 - blocks / sm_count_);
    const double sparse_readers =
        model_.sparse_readers +
        (kernel_.weights.is_transposed && !shares_sm_ ? model_.transposed_readers : 0);
    const double mainloop_us =
        soft_max(model_.norm, {consumers_us(load), issue_us(), latency_us, load * copier_us,
                               load * (weight_mb_ + x_mb_) * model_.sm_us_per_mb,
                               tpc_load * issued_mb * model_.tpc_us_per_mb,
                               blocks * l2_mb_ * model_.l2_us_per_mb,
                               blocks * dram_us() * (1 + sparse_readers * idle_share)});
    if (kernel_.is_ping_pong()) {
      // Each team has two tiles' time for its products and its epilogue.
      return (model_.ping_pong_slowness + model_.ping_pong_drag * std::log2(k_tiles_)) *
             soft_max(2 * model_.norm, {mainloop_us, (mainloop_us + epilogue_us()) / 2});
    }
    return model_.tile_us + mainloop_us + split_k_us() + epilogue_us() +
           (doubled ? model_.doubling_us : 0);
  }

  // With `load` blocks on the SM.
  [[nodiscard]] double consumers_us(double load) const {
    if (!is_packed_) {
      const double width = std::max(tokens_, tokens_ / 2 + model_.tensor_floor_tokens);
      const double slowness = (kernel_.weights.sums_segments ? model_.segments_slowness : 1) *
                              (kernel_.weights.is_transposed ? model_.transposed_slowness : 1);
      return slowness * load * k_tiles_ * mma_tiles_ * width * tensor_us_per_token_;
    }
    const double escapes =
        shape_.format.encoding == WeightEncoding::kLossless ? model_.escape_instructions : 0;
    const double instructions = decoding_instructions(shape_.format);
    const double scaled = width_ * (shape_.format.has_groups() ? 1 + model_.block_scaling : 1);
    const double strips = load * k_tiles_ * mma_tiles_;
    const double tensor_us = strips * width_ * tensor_us_per_token_;
    const double scheduler_us = strips * (instructions * model_.scheduler_us_per_instruction +
                                          scaled * model_.scheduler_us_per_token);
    const double k_tile_us =
        budget_.mma_tiles * ((instructions + escapes) * model_.warp_us_per_instruction +
                             scaled * model_.warp_us_per_token) +
        (width_ > kFragmentTokens ? model_.warp_us_per_wgmma_wait : 0);
    const int turns =
        ceil_div(shape_.storage.ring.k_tiles_per_stage, shape_.storage.ring.consumers_along_k);
    const double warp_us = k_tiles_ / shape_.storage.ring.k_tiles_per_stage * turns * k_tile_us +
                           fills_ * model_.warp_us_per_stage;
    const double norm = model_.consumer_norm;
    return std::pow(std::pow(std::max(tensor_us, scheduler_us), norm) + std::pow(warp_us, norm),
                    1 / norm);
  }

  [[nodiscard]] double issue_us() const {
    const double x_boxes = kernel_.weights.has_transposed_x ? tokens_ / kTransposedBoxRows : 1;
    const double boxes =
        shape_.loads_x_by_stage ? fills_ : k_tiles_ * std::max(boxes_across_, x_boxes);
    return boxes * model_.issue_us_per_box + fills_ * model_.issue_us_per_stage;
  }

  [[nodiscard]] double compute_us() const { return std::max(consumers_us(1), issue_us()); }

  // The tokens that a wgmma is wide, on average over a block's tiles.
  [[nodiscard]] double mma_width() const {
    const int last_tokens = (grid_.problem.tokens - 1) % grid_.tile.tokens + 1;
    const double full = kernel_.widths.for_tokens(grid_.tile.tokens);
    // The blocks of a cluster wait for each other.
    if (one_wave_ || cluster_.along_tokens > 1) return full;
    return full - (full - kernel_.widths.for_tokens(last_tokens)) / token_tiles_;
  }

  // A multicast read serves two blocks. Plain ones are merged within a GPC, the more often the
  // fewer different boxes are in demand.
  [[nodiscard]] double read_from_l2_mb() const {
    const auto share = [&](int sharers, double streams) {
      if (sharers > 1) return 1.0 / sharers;
      const double merged = std::exp(-streams * cluster_.split_k / model_.merging_streams);
      return 1 - merged * (1 - model_.merged_share);
    };
    const double feature_tiles =
        (one_wave_ ? grid_.cluster_tiles.features : grid_.raster_width) * cluster_.along_features();
    return weight_mb_ * share(cluster_.along_tokens, feature_tiles) +
           x_mb_ *
               share(cluster_.along_features(),
                     one_wave_ ? token_tiles_ : std::min(token_tiles_, sm_count_ / feature_tiles));
  }

  [[nodiscard]] double dram_us() const {
    const double all_weight_mb = feature_mb_ * grid_.k_tiles * grid_.problem.features * weights_;
    const double all_x_mb = kTokenMb * grid_.k_tiles * grid_.problem.tokens;
    // The pieces of 128 bytes that lie side by side and are asked for together.
    const double burst = kernel_.weights.is_transposed
                             ? boxes_across_ * cluster_.along_features()
                             : shape_.storage.ring.k_tiles_per_stage * cluster_.along_tokens;
    const double short_burst =
        kernel_.weights.is_transposed ? model_.transposed_burst : model_.short_burst;
    const double first_us = model_.dram_us_per_mb *
                            (1 + (is_packed_ ? 0 : short_burst / (burst * burst))) *
                            (all_weight_mb + (all_x_mb > kResidentXMb ? all_x_mb : 0));
    const double again_us =
        model_.reread_us_per_mb * all_weight_mb * (1 - 1.0 / grid_.cluster_tiles.tokens);
    const double output_mb = 2e-6 * grid_.problem.features * grid_.problem.tokens;
    const double write_us =
        is_packed_ || output_mb <= kResidentXMb
            ? 0
            : model_.dram_write_us_per_mb * output_mb * (shape_.adds_residual ? 2 : 1);
    return (first_us + again_us + write_us) / all_blocks_ * dram_slowness_;
  }

  [[nodiscard]] double split_k_us() const {
    if (cluster_.split_k == 1) return 0;
    const double partials_mb = 4e-6 * weights_ * shape_.storage.ring.consumers_along_k *
                               round_up(grid_.tile.features, 16) *
                               round_up(grid_.tile.tokens, kFragmentTokens * cluster_.split_k);
    return model_.split_us + model_.split_us_per_token * tokens_ +
           model_.split_us_per_mb * partials_mb +
           (shape_.storage.partials.overlays_ring ? model_.split_barrier_us : 0);
  }

  [[nodiscard]] double epilogue_us() const {
    const bool is_ragged = grid_.tile.features % kMmaFeatures != 0;
    const double mb = tokens_ / cluster_.split_k * 2e-6 * grid_.tile.features;
    double us_per_mb =
        persistent_ && !is_ragged ? model_.hidden_store_us_per_mb : model_.store_us_per_mb;
    if (is_packed_) return mb * us_per_mb;
    if (budget_.consumers == 1) us_per_mb += model_.one_consumer_store_us_per_mb;
    if (kernel_.max_features() == 4 * kMmaFeatures) us_per_mb += model_.two_tile_store_us_per_mb;
    if (kernel_.is_ping_pong()) us_per_mb = model_.lone_store_us_per_mb;
    if (is_ragged) us_per_mb += model_.ragged_store_us_per_mb;
    if (shape_.activates) us_per_mb += model_.activation_us_per_mb;
    if (!shape_.has_aligned_outputs) {
      const double residual = shape_.adds_residual ? model_.unaligned_residual_us_per_mb : 0;
      us_per_mb += (model_.unaligned_store_us_per_mb + residual) / budget_.consumers;
    }
    if (kernel_.keeps_slopes()) us_per_mb *= 1 + weights_;
    if (!shape_.adds_residual) return mb * us_per_mb;
    const int passes = kernel_.is_ping_pong()
                           ? ceil_div(grid_.tile.tokens, shape_.storage.output_buffer.tokens)
                           : 1;
    return mb * (us_per_mb + model_.residual_us_per_mb) + passes * model_.residual_pass_us;
  }

  // Paid once, before the first wave or after the last.
  [[nodiscard]] double ends_us() const {
    const auto repacked_bytes = shape_.repacked_weight_bytes + shape_.repacked_x_bytes;
    return model_.launch_us + model_.cluster_us * std::log2(cluster_.blocks()) +
           model_.first_stage_us_per_mb * 1e-6 * shape_.storage.ring.stage_bytes +
           model_.last_stage * compute_us() / fills_ +
           (kernel_.is_ping_pong() ? epilogue_us() : 0) +
           (budget_.max_tokens > (is_packed_ ? 64 : 32) ? model_.wide_kernel_us : 0) +
           kRepackUsPerByte * static_cast<double>(repacked_bytes);
  }

  const CostModel& model_;
  const LaunchShape& shape_;
  const TileGrid& grid_;
  ClusterShape cluster_;
  double sm_count_;
  int resident_;
  // The prices are an H100's. These two adapt them to this GPU's rates.
  double dram_slowness_;
  double tensor_us_per_token_;

  const KernelRow& kernel_ = kKernels[shape_.kernel];
  const RegisterBudget& budget_ = kernel_.budget;
  bool is_packed_ = kernel_.weights.operands != Operands::kDense;
  double feature_mb_ = shape_.feature_bytes * 1e-6;  // For one k-tile.
  double weights_ = kernel_.weights_per_tile();
  double boxes_across_ = kernel_.weights.is_transposed ? grid_.tile.features / kMmaFeatures : 1;
  bool persistent_ = shape_.clusters < grid_.cluster_tile_count();
  bool shares_sm_ = shape_.storage.total_bytes() <= kHalfSmSharedBytes && budget_.blocks_per_sm > 1;
  int wave_ = shares_sm_ && !persistent_ ? 2 * resident_ : resident_;  // In clusters.
  bool one_wave_ = grid_.cluster_tile_count() <= wave_;
  double all_blocks_ = static_cast<double>(grid_.cluster_tile_count()) * cluster_.blocks();
  double token_tiles_ = grid_.cluster_tiles.tokens * cluster_.along_tokens;
  double k_tiles_ = ceil_div(grid_.k_tiles, cluster_.split_k);
  double fills_ = std::ceil(k_tiles_ / shape_.storage.ring.k_tiles_per_stage);
  // Most kernels multiply all of their MMA tiles, also those that the tile leaves empty.
  double mma_tiles_ = kernel_.can_share_k() ? ceil_div(grid_.tile.features, kMmaFeatures)
                                            : budget_.consumers * budget_.mma_tiles;
  double width_ = mma_width();
  // Over several waves, a block's tiles include some of the narrower last ones.
  double tokens_ =
      one_wave_ ? grid_.tile.tokens : (grid_.tile.tokens + grid_.problem.tokens / token_tiles_) / 2;
  double weight_mb_ = weights_ * k_tiles_ * grid_.tile.features * feature_mb_;
  double x_mb_ = k_tiles_ * tokens_ * kTokenMb;
  double l2_mb_ = read_from_l2_mb();
};

}  // namespace

const CostModel& CostModel::of(Operands operands) {
  static constexpr CostModel kDenseCosts;
  if (operands == Operands::kDense) return kDenseCosts;
  return operands == Operands::kDecoded ? kDecodedCosts : kFloat8Costs;
}

double CostModel::estimate_us(const DeviceDescription& device, const LaunchShape& shape) const {
  return Estimate(*this, device, shape).total_us();
}

}  // namespace torch_ops::sm90
