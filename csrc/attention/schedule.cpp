#include "attention/schedule.h"

#include <algorithm>
#include <bit>

namespace torch_ops::attention {
namespace {

constexpr int kWarps = 4;
constexpr std::int64_t kLeastSplitTokens = 64;
// Up to here one cluster is faster than more blocks with a second kernel. Beyond it a sequence is
// split even in a large batch, so that a long one among short ones does not finish alone.
constexpr std::int64_t kLongContextTokens = 4096;

int splits_for(std::int64_t contexts, std::int64_t tokens, int sm_count) {
  const std::int64_t for_balance = std::min<std::int64_t>(tokens / kLongContextTokens, kMergeWidth);
  const std::int64_t most = tokens > kLongContextTokens ? kMergeWidth * kMergeWidth : kMergeWidth;
  const auto splits = static_cast<unsigned>(std::clamp<std::int64_t>(
      std::min(std::max(sm_count / contexts, for_balance), tokens / kLeastSplitTokens), 1, most));
  return static_cast<int>(splits > kMergeWidth ? splits : std::bit_floor(splits));
}

}  // namespace

Schedule Schedule::of(const DecodeAttention& attention, int sm_count, bool has_clusters) {
  const std::int64_t groups = ceil_div(attention.q_heads / attention.kv_heads, kBlockQueries);
  const std::int64_t contexts = attention.batch * attention.kv_heads * groups;
  const std::int64_t tokens = std::min(attention.capacity, attention.window);
  // The splits and the warps set the order of summation. Where they are merged does not.
  const int splits =
      attention.batch_invariant ? kMergeWidth : splits_for(contexts, tokens, sm_count);
  return {.query_groups = static_cast<int>(groups),
          .splits = splits,
          .warps = kWarps,
          .merges_in_cluster = has_clusters && splits > 1 && splits <= kMergeWidth};
}

}  // namespace torch_ops::attention
