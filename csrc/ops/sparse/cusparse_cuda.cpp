// backend="cusparse": plain CSR indices and preprocessed plans, made at a pattern's first use.
#include "ops/sparse/cusparse_cuda.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>

#include <map>
#include <mutex>

#include "ops/binding/launching_cuda.h"
#include "ops/binding/module.h"
#include "ops/binding/tensor_layout.h"
#include "ops/sparse/kept_memory_cuda.h"

namespace torch_ops::ops::sparse {
namespace {

// Whether the tensor may hold a different pattern when a captured graph is replayed, as a graph's
// input buffer or another graph's output may. A CsrMatrix's own pattern cannot: it owns its memory,
// and PyTorch has never written to it.
bool may_be_refilled(const Tensor& pattern) {
  return !pattern.storage().resizable() || pattern.is_inference() || pattern._version() != 0;
}

struct PlanAndBuffer {
  std::unique_ptr<sparse::CusparsePlan> plan;
  Tensor buffer;
};

class CusparseMatrix {
 public:
  // It synchronises, so that other streams may use the indices.
  explicit CusparseMatrix(const SparseOperand& a)
      : owner_(a.pattern.storage().getWeakStorageImpl()), shape_(a.shape) {
    const auto [rows, columns] =
        decode_pattern(a.pattern, shape_.rows, shape_.columns, shape_.entries);
    const bool is_small = shape_.entries <= sparse::kMaxSide;
    const auto options = rows.options().dtype(is_small ? at::kInt : at::kLong);
    row_starts_ = empty_to_keep(shape_.rows + 1, options);
    row_starts_.copy_(
        at::searchsorted(rows, at::arange(shape_.rows + 1, rows.options()), is_small));
    columns_ = empty_to_keep(shape_.entries, options).copy_(columns);
    const Tensor places = rows.to(at::kLong).mul_(shape_.columns).add_(columns);
    const auto is_increasing = [](const Tensor& keys) {
      return keys.slice(0, 1).gt(keys.slice(0, 0, -1)).all().item<bool>();
    };
    repeats_columns_ =
        !is_increasing(places) && !(is_small && is_increasing(std::get<0>(places.sort())));
  }

  // A graph of torch.compile's outlives the matrix, and is replayed for any other whose pattern
  // comes to lie at the same address. Holding on to the pattern rules that out.
  void serve_captured_graph(const Tensor& pattern) {
    captured_pattern_ = pattern.storage();
    graphs_.add_captured_graph();
  }
  [[nodiscard]] bool serves_a_graph() const { return graphs_.any_is_alive(); }
  void forget_dead_graphs() {
    if (!serves_a_graph()) captured_pattern_ = {};
  }

  [[nodiscard]] bool is_orphan() const { return owner_.expired(); }
  // Whether a row names a column twice. cuSPARSE does not promise to get such a matrix right.
  [[nodiscard]] bool repeats_columns() const { return repeats_columns_; }

  void launch(const sparse::Product& product) {
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    // A buffer is scratch space too, so each stream has its own. Memory that a capture allocates
    // belongs to its graph, so that cannot be kept.
    const Key key{stream, product.width};
    const std::scoped_lock lock(mutex_);
    if (!plans_.contains(key) && !is_capturing()) {
      PlanAndBuffer made = make_plan(product, empty_to_keep);
      made.plan->preprocess(made.buffer.mutable_data_ptr(), stream);
      plans_.emplace(key, std::move(made));
    }
    const auto run = [&](const PlanAndBuffer& with) {
      with.plan->launch(product, with.buffer.mutable_data_ptr(), stream);
    };
    const auto empty_for_graph = [](std::int64_t size, at::TensorOptions options) {
      return at::empty({size}, options);
    };
    const auto kept = plans_.find(key);
    kept != plans_.end() ? run(kept->second) : run(make_plan(product, empty_for_graph));
  }

 private:
  using Key = std::pair<cudaStream_t, std::int64_t>;
  using Allocate = Tensor (*)(std::int64_t size, at::TensorOptions options);

  [[nodiscard]] PlanAndBuffer make_plan(const sparse::Product& product, Allocate allocate) const {
    const bool is_64_bit = columns_.scalar_type() == at::kLong;
    auto plan = sparse::CusparsePlan::make(
        {shape_, {row_starts_.const_data_ptr(), is_64_bit}, {columns_.const_data_ptr(), is_64_bit}},
        product);
    const auto bytes = static_cast<std::int64_t>(plan->buffer_bytes());
    return {std::move(plan), allocate(bytes, columns_.options().dtype(at::kByte))};
  }

  c10::weak_intrusive_ptr<c10::StorageImpl> owner_;  // It also keeps the address from being reused.
  c10::Storage captured_pattern_;
  CapturedGraphs graphs_;
  sparse::Shape shape_;
  Tensor row_starts_;
  Tensor columns_;
  bool repeats_columns_;
  std::mutex mutex_;
  std::map<Key, PlanAndBuffer> plans_;
};

class MatrixCache {
 public:
  // Null inside a capture, unless the pattern has been used before.
  std::shared_ptr<CusparseMatrix> get(const SparseOperand& a) {
    const std::scoped_lock lock(mutex_);
    const auto* key = a.pattern.storage().unsafeGetStorageImpl();
    const auto found = matrices_.find(key);
    if (is_capturing()) {
      if (found == matrices_.end() || may_be_refilled(a.pattern)) return nullptr;
      found->second->serve_captured_graph(a.pattern);
    }
    if (found != matrices_.end()) return found->second;
    drop_orphans();
    return matrices_[key] = std::make_shared<CusparseMatrix>(a);
  }

  void release(const Tensor& pattern) {
    const std::scoped_lock lock(mutex_);
    const auto found = matrices_.find(pattern.storage().unsafeGetStorageImpl());
    if (found != matrices_.end() && !found->second->serves_a_graph()) matrices_.erase(found);
    drop_orphans();
  }

 private:
  // A backward pass or a graph can use a pattern after its CsrMatrix has released it.
  void drop_orphans() {
    for (const auto& entry : matrices_) entry.second->forget_dead_graphs();
    std::erase_if(matrices_, [](const auto& entry) { return entry.second->is_orphan(); });
  }

  std::mutex mutex_;
  std::map<const c10::StorageImpl*, std::shared_ptr<CusparseMatrix>> matrices_;
};

// Never destroyed: CUDA may be gone by then.
MatrixCache& cache() {
  static auto* const instance = new MatrixCache;
  return *instance;
}

// Frees what try_cusparse keeps for a pattern, unless a captured graph still reads it.
void release_cusparse(const Tensor& pattern) { cache().release(pattern); }

}  // namespace

bool try_cusparse(const SparseCall& call, sparse::Product product, const Tensor& out) {
  const SparseOperand a = call.operand();
  const auto matrix = a.shape.entries > 0 ? cache().get(a) : nullptr;
  if (!matrix || matrix->repeats_columns()) return false;

  // cuSPARSE conjugates only along with a transposition, but conj(A) x = conj(A conj(x)).
  const Tensor x = aligned_and_contiguous(product.conjugate ? call.x.conj_physical() : call.x);
  const at::ScalarType wide = at::toOpMathType(out.scalar_type());
  const bool is_direct =
      !product.conjugate && out.scalar_type() == wide && is_aligned_and_contiguous(out);
  const Tensor sums = is_direct ? out : at::empty(out.sizes(), out.options().dtype(wide));
  if (!is_direct) product.alpha = 1;
  if (is_direct && call.reads_y()) {
    if (call.y->const_data_ptr() != out.const_data_ptr()) out.copy_(*call.y);
  } else {
    sums.zero_();  // Nothing promises that beta = 0 hides a NaN from cuSPARSE.
    product.beta = 0;
  }
  product.x.data = x.const_data_ptr();
  product.out.data = sums.mutable_data_ptr();
  matrix->launch(product);
  if (!is_direct)
    out.copy_(call.scaled_and_added(product.conjugate ? sums.conj_physical_() : sums));
  return true;
}

TORCH_OPS_BINDINGS(module) {
  module.def("release_cusparse", torch::wrap_pybind_function_no_gil(release_cusparse));
}

}  // namespace torch_ops::ops::sparse
