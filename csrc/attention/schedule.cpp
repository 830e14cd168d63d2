#include "attention/schedule.h"

#include <algorithm>
#include <bit>

namespace torch_ops::attention {
namespace {

constexpr int kUsualWarps = 4;
constexpr std::int64_t kLeastSplitTokens = 64;
// Up to here one cluster is faster than more blocks with a second kernel.
constexpr std::int64_t kLongContextTokens = 4096;

// As many as fill the SMs once. A cluster's size is a power of two.
int splits_for(std::int64_t contexts, std::int64_t tokens, int sm_count) {
  const std::int64_t most = tokens > kLongContextTokens ? kMergeWidth * kMergeWidth : kMergeWidth;
  const auto splits = static_cast<unsigned>(
      std::clamp<std::int64_t>(std::min(sm_count / contexts, tokens / kLeastSplitTokens), 1, most));
  return static_cast<int>(splits > kMergeWidth ? splits : std::bit_floor(splits));
}

// The warps' rings set how many blocks a Hopper SM holds. With heads of 128 that is one of 8 warps,
// two of 6, three of 4 and four of 3. With more room than a wave needs, its blocks would crowd on
// the SMs that come free first.
int hopper_warps(std::int64_t blocks, int splits, std::int64_t tokens, std::int64_t sm_count) {
  if (splits > 1) return 2 * blocks <= sm_count ? 6 : kUsualWarps;
  const bool fills_last_wave = 4 * ((blocks - 1) % sm_count + 1) > 3 * sm_count;
  if (fills_last_wave && (blocks <= sm_count || tokens > kLongContextTokens)) return 8;
  return blocks > 3 * sm_count ? 3 : kUsualWarps;
}

}  // namespace

Schedule Schedule::of(const DecodeAttention& attention, int sm_count, bool is_hopper) {
  const std::int64_t groups = ceil_div(attention.q_heads / attention.kv_heads, kBlockQueries);
  const std::int64_t contexts = attention.batch * attention.kv_heads * groups;
  const std::int64_t tokens = std::min(attention.capacity, attention.window);
  // The splits and the warps set the order of summation. Where they are merged does not.
  int splits = kMergeWidth;
  int warps = kUsualWarps;
  if (!attention.batch_invariant) {
    splits = splits_for(contexts, tokens, sm_count);
    if (is_hopper) warps = hopper_warps(contexts * splits, splits, tokens, sm_count);
  }
  return {.query_groups = static_cast<int>(groups),
          .splits = splits,
          .warps = warps,
          .merges_in_cluster = is_hopper && splits > 1 && splits <= kMergeWidth};
}

}  // namespace torch_ops::attention
