#include "ops/attention/call.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>

namespace torch_ops::ops::attention {
namespace {

bool expect(const c10::SymBool& condition) { return condition.expect_true(__FILE__, __LINE__); }

bool is_multiple(const c10::SymInt& count, const c10::SymInt& divisor) {
  return expect_equal(TORCH_GUARD_OR_FALSE(divisor.sym_eq(0)) ? count : count % divisor, 0);
}

}  // namespace

double AttentionCall::scale_or_default() const {
  return scale.value_or(1 / std::sqrt(static_cast<double>(q.size(2))));
}

std::int64_t AttentionCall::reach() const {
  return std::min(window.value_or(capacity()), capacity());
}

void AttentionCall::check(const char* op) const {
  const ArgumentChecks checks(op, "q", q);
  checks.like_lead("key_cache", key_cache);
  checks.like_lead("value_cache", value_cache);
  checks.on_lead_device("lengths", lengths);
  TORCH_CHECK(q.dim() == 3, op, ": expected q of shape [batch, heads, head size], got ",
              q.sym_sizes());
  TORCH_CHECK(key_cache.dim() == 4, op,
              ": expected key_cache of shape [batch, heads, tokens, head size], got ",
              key_cache.sym_sizes());
  checks.shape("key_cache", key_cache,
               {q.sym_size(0), key_cache.sym_size(1), key_cache.sym_size(2), q.sym_size(2)});
  checks.shape("value_cache", value_cache, key_cache.sym_sizes());
  TORCH_CHECK(is_multiple(q.sym_size(1), key_cache.sym_size(1)), op,
              ": expected q's heads to be a multiple of key_cache's ", key_cache.sym_size(1),
              ", got ", q.sym_size(1));
  check_index_dtype(op, "lengths", lengths.scalar_type());
  checks.shape("lengths", lengths, {q.sym_size(0)});
  TORCH_CHECK(!window || *window > 0, op, ": expected a window of at least 1, got ", *window);
  if (!is_given(sinks)) return;
  checks.on_lead_device("sinks", *sinks);
  check_supported(op, "sinks", sinks->scalar_type());
  checks.shape("sinks", *sinks, {q.sym_size(1)});
}

Tensor AttentionCall::empty_result() const { return at::empty_symint(q.sym_sizes(), q.options()); }

void AppendCall::check() const {
  attention(q).check(kName);
  const ArgumentChecks checks(kName, "q", q);
  checks.writable("key_cache", key_cache);
  checks.writable("value_cache", value_cache);
  checks.like_lead("key", key);
  checks.shape("key", key, {q.sym_size(0), key_cache.sym_size(1), q.sym_size(2)});
  checks.like_lead("value", value);
  checks.shape("value", value, key.sym_sizes());
  checks.on_lead_device("rotation", rotation);
  TORCH_CHECK(rotation.scalar_type() == at::kFloat, kName,
              ": expected rotation to be float32, got ", name_of(rotation.scalar_type()));
  TORCH_CHECK(rotation.dim() == 3 && expect((rotation.sym_size(1) * 2).sym_le(q.sym_size(2))),
              kName, ": expected rotation of shape [batch, pairs, 2] with at most ",
              q.sym_size(2) / 2, " pairs, got ", rotation.sym_sizes());
  checks.shape("rotation", rotation, {q.sym_size(0), rotation.sym_size(1), 2});
  const auto check_weight = [&](const char* name, const std::optional<Tensor>& weight) {
    if (!is_given(weight)) return;
    checks.like_lead(name, *weight);
    checks.shape(name, *weight, {q.sym_size(2)});
  };
  check_weight("q_weight", q_weight);
  check_weight("key_weight", key_weight);
}

}  // namespace torch_ops::ops::attention
