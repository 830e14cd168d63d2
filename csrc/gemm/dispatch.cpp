// From a problem to its launcher, by way of the planner and a cache.
#include <mutex>
#include <unordered_map>

#include "gemm/cublaslt/launcher.h"
#include "gemm/sm90/launcher.h"
#include "torch_ops/core/error.h"
#include "torch_ops/gemm.h"

namespace torch_ops {
namespace {

struct Request {
  LinearGroup group;
  const DeviceDescription* device;
  std::optional<Plan> plan;

  bool operator==(const Request&) const = default;
};

struct RequestHash {
  std::size_t operator()(const Request& request) const { return request.group.first().hash(); }
};

PreparedLinear prepare_choice(const Request& request, PlanChoice choice) {
  try {
    if (const char* why = plan_obstacle(request.group, *request.device, choice.plan)) fail(why);
    const auto* own = std::get_if<Sm90Plan>(&choice.plan);
    auto launcher = own != nullptr ? sm90::make_launcher(request.group, *request.device, *own)
                                   : cublaslt::make_launcher(request.group, *request.device,
                                                             std::get<CublasLtPlan>(choice.plan));
    return {std::move(choice), std::move(launcher)};
  } catch (const Error& error) {
    std::string n;
    for (const LinearProblem& layer : request.group.outputs()) {
      n += concat(n.empty() ? "" : "+", layer.n);
    }
    fail("plan '", plan_name(choice.plan), "' cannot run M=", request.group.first().m, ", N=", n,
         ", K=", request.group.first().k, ": ", error.what());
  }
}

PreparedLinear prepare(const Request& request, const TunedPlans& tuned) {
  if (request.plan) return prepare_choice(request, {*request.plan, "it was asked for"});
  if (request.group.is_grouped())
    return prepare_choice(request, choose_plan(request.group, *request.device));
  if (const Plan* plan = tuned.find(request.group, *request.device)) {
    try {
      return prepare_choice(request, {*plan, "the tuning cache names it"});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): not for these options, so plan anew.
    }
  }
  PreparedLinear prepared = prepare_choice(request, choose_plan(request.group, *request.device));
  prepared.tuned_only_for_other_gpus = tuned.is_only_for_others(*request.device);
  return prepared;
}

class PreparedCache {
 public:
  std::shared_ptr<const PreparedLinear> get(const Request& request) {
    std::unique_lock lock(mutex_);
    if (const auto found = entries_.find(request); found != entries_.end()) return found->second;
    const std::shared_ptr<const TunedPlans> tuned = tuned_;
    lock.unlock();
    auto prepared = std::make_shared<const PreparedLinear>(prepare(request, *tuned));
    lock.lock();
    if (entries_.size() >= kMaxEntries) entries_.clear();
    if (tuned == tuned_) entries_.emplace(request, prepared);
    return prepared;
  }

  void use(std::vector<TunedPlan> plans) {
    const std::scoped_lock lock(mutex_);
    tuned_ = std::make_shared<const TunedPlans>(std::move(plans));
    entries_.clear();
  }

 private:
  // A server meets ever new M. Starting over is rare at this size, and costs one planning a shape.
  static constexpr std::size_t kMaxEntries = 1 << 15;

  std::mutex mutex_;
  std::shared_ptr<const TunedPlans> tuned_ = std::make_shared<const TunedPlans>();
  std::unordered_map<Request, std::shared_ptr<const PreparedLinear>, RequestHash> entries_;
};

// Never destroyed: other threads may still call while the process exits.
PreparedCache& cache() {
  static auto* const instance = new PreparedCache;
  return *instance;
}

}  // namespace

void use_tuned_plans(std::vector<TunedPlan> plans) { cache().use(std::move(plans)); }

std::shared_ptr<const PreparedLinear> prepare_linear(const LinearGroup& group, cudaStream_t stream,
                                                     const std::optional<Plan>& plan) {
  return cache().get({group, &describe_device(stream), plan});
}

std::vector<Plan> linear_plans(const LinearGroup& group, cudaStream_t stream) {
  const DeviceDescription& device = describe_device(stream);
  std::vector<Plan> plans;
  for (const RankedPlan& ranked : rank_sm90_plans(group, device)) plans.emplace_back(ranked.plan);
  if (plan_obstacle(group, device, CublasLtPlan{}) == nullptr) {
    plans.emplace_back(CublasLtPlan{});
    for (const CublasLtPlan& plan : cublaslt::named_plans(group, device)) plans.emplace_back(plan);
  }
  return plans;
}

}  // namespace torch_ops
