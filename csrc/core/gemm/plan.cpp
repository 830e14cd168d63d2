#include "torch_ops/core/gemm/plan.h"

#include <charconv>

#include "torch_ops/core/error.h"

namespace torch_ops {
namespace {

class NameReader {
 public:
  explicit NameReader(std::string_view name) : rest_(name) {}

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  template <class Integer>
  bool take(std::string_view prefix, Integer& value) {
    if (!take(prefix)) return false;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    rest_.remove_prefix(end - rest_.data());
    return error == std::errc{};
  }

  [[nodiscard]] bool at_end() const { return rest_.empty(); }

 private:
  std::string_view rest_;
};

std::optional<Plan> read_plan(NameReader& reader) {
  if (reader.take("cublaslt")) {
    if (reader.at_end()) return CublasLtPlan{};
    CublasLtPlan::Algorithm algorithm{};
    for (std::uint32_t& field : algorithm) {
      if (!reader.take("_", field)) return std::nullopt;
    }
    return CublasLtPlan{algorithm};
  }
  Sm90Plan plan;
  if (!(reader.take("sm90_", plan.rows) && reader.take("x", plan.tokens) &&
        reader.take("x", plan.stage_k) && reader.take("_cluster", plan.cluster.along_rows) &&
        reader.take("x", plan.cluster.along_tokens) &&
        reader.take("_split", plan.cluster.split_k))) {
    return std::nullopt;
  }
  plan.half_sm = reader.take("_half");
  plan.ping_pong = !plan.half_sm && reader.take("_pingpong");
  if (!plan.half_sm && !plan.ping_pong && !reader.take("_full")) return std::nullopt;
  return plan;
}

}  // namespace

// Not concat(): a stream would group digits by the program's locale.
std::string plan_name(const Plan& plan) {
  using std::to_string;
  if (const auto* own = std::get_if<Sm90Plan>(&plan)) {
    const char* whole_sm = own->ping_pong ? "_pingpong" : "_full";
    return "sm90_" + to_string(own->rows) + "x" + to_string(own->tokens) + "x" +
           to_string(own->stage_k) + "_cluster" + to_string(own->cluster.along_rows) + "x" +
           to_string(own->cluster.along_tokens) + "_split" + to_string(own->cluster.split_k) +
           (own->half_sm ? "_half" : whole_sm);
  }
  std::string name = "cublaslt";
  if (const auto& algorithm = std::get<CublasLtPlan>(plan).algorithm) {
    for (const std::uint32_t field : *algorithm) name += "_" + to_string(field);
  }
  return name;
}

Plan parse_plan(std::string_view name) {
  NameReader reader(name);
  const std::optional<Plan> plan = read_plan(reader);
  if (plan && reader.at_end()) return *plan;
  fail("plan must be a name from tuning.plans, such as 'cublaslt' or ",
       "'sm90_48x16x128_cluster2x1_split1_half', got '", name, "'");
}

}  // namespace torch_ops
