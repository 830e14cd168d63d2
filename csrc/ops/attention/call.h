// The arguments of decode_attention, and of the decoder's _append_and_attend.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/binding/argument_checks.h"
#include "ops/binding/operator.h"

namespace torch_ops::ops::attention {

struct AttentionCall {
  static constexpr const char* kName = "decode_attention";
  static constexpr Schema kSchema{
      kName,
      "Tensor q, Tensor key_cache, Tensor value_cache, Tensor lengths, float? scale=None, "
      "int? window=None, Tensor? sinks=None, bool batch_invariant=False",
      "Tensor"};

  const Tensor& q;
  const Tensor& key_cache;
  const Tensor& value_cache;
  const Tensor& lengths;
  std::optional<double> scale;
  std::optional<std::int64_t> window;
  const std::optional<Tensor>& sinks;
  bool batch_invariant;

  [[nodiscard]] bool any_input(TensorTest test) const {
    return test(q) || test(key_cache) || test(value_cache) || (is_given(sinks) && test(*sinks));
  }
  [[nodiscard]] std::int64_t capacity() const { return key_cache.size(2); }
  [[nodiscard]] Tensor clamped_lengths() const {
    return lengths.to(at::kLong).clamp(0, capacity());
  }
  [[nodiscard]] double scale_or_default() const;
  // The most tokens that a sequence attends to.
  [[nodiscard]] std::int64_t reach() const;

  void check(const char* op = kName) const;
  [[nodiscard]] Tensor empty_result() const;
};

// Normalises and rotates q and `key`, makes `key` and `value` each sequence's last token, and
// attends. `lengths` counts that token.
struct AppendCall {
  static constexpr const char* kName = "_append_and_attend";
  static constexpr Schema kSchema{
      kName,
      "Tensor q, Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
      "Tensor lengths, Tensor rotation, Tensor? q_weight, Tensor? key_weight, float eps, "
      "float weight_offset, float? scale, int? window, Tensor? sinks, bool batch_invariant",
      "Tensor"};

  const Tensor& q;
  const Tensor& key;
  const Tensor& value;
  const Tensor& key_cache;
  const Tensor& value_cache;
  const Tensor& lengths;
  const Tensor& rotation;
  const std::optional<Tensor>& q_weight;
  const std::optional<Tensor>& key_weight;
  double eps;
  double weight_offset;
  std::optional<double> scale;
  std::optional<std::int64_t> window;
  const std::optional<Tensor>& sinks;
  bool batch_invariant;

  [[nodiscard]] AttentionCall attention(const Tensor& query) const {
    return {query, key_cache, value_cache, lengths, scale, window, sinks, batch_invariant};
  }
  [[nodiscard]] bool any_input(TensorTest test) const {
    return attention(q).any_input(test) || test(key) || test(value) || test(rotation) ||
           (is_given(q_weight) && test(*q_weight)) || (is_given(key_weight) && test(*key_weight));
  }

  void check() const;
  [[nodiscard]] Tensor empty_result() const { return attention(q).empty_result(); }
};

}  // namespace torch_ops::ops::attention
