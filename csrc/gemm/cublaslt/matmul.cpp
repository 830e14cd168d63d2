// cuBLASLt is column-major, so it computes out.T = weight @ x.T: the weight is its A and x its B.
#include "gemm/cublaslt/matmul.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "gemm/cublaslt/device_factors.h"
#include "torch_ops/core/error.h"
#include "torch_ops/core/gemm/cublaslt_split_k.h"
#include "torch_ops/runtime/context.h"

namespace torch_ops {

std::size_t cublaslt_version() { return cublasLtGetVersion(); }

namespace cublaslt {
namespace {

constexpr int kSuggestions = 8;

struct AlgorithmField {
  cublasLtMatmulAlgoConfigAttributes_t attribute;
  std::size_t bytes;
};

// In the order of CublasLtPlan::Algorithm.
constexpr std::array<AlgorithmField, 9> kAlgorithmFields{{
    {CUBLASLT_ALGO_CONFIG_ID, 4},
    {CUBLASLT_ALGO_CONFIG_TILE_ID, 4},
    {CUBLASLT_ALGO_CONFIG_STAGES_ID, 4},
    {CUBLASLT_ALGO_CONFIG_SPLITK_NUM, 4},
    {CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, 4},
    {CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, 4},
    {CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, 4},
    {CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, 2},
    {CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, 2},
}};
constexpr int kIdField = 0;
constexpr int kSplitField = 3;
constexpr int kReductionField = 4;
constexpr int kClusterField = 8;

// The other schemes add split-K's partial sums in the output's type.
constexpr std::uint32_t kAllowedReductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;

void check(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail("cuBLASLt could not ", action, ": ", cublasLtGetStatusName(status));
  }
}

CublasLtPlan::Algorithm fields_of(const cublasLtMatmulAlgo_t& algorithm) {
  CublasLtPlan::Algorithm fields{};
  for (std::size_t i = 0; i < fields.size(); ++i) {
    check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, kAlgorithmFields[i].attribute,
                                               &fields[i], kAlgorithmFields[i].bytes, nullptr),
          "describe an algorithm");
  }
  return fields;
}

CublasLtPlan::Algorithm with_sound_split(CublasLtPlan::Algorithm fields, std::int64_t k) {
  const auto split = static_cast<std::int32_t>(fields[kSplitField]);
  fields[kSplitField] = sound_split(fields[kIdField], k, split);
  if (split > 1 && fields[kSplitField] == 1)
    fields[kReductionField] = CUBLASLT_REDUCTION_SCHEME_NONE;
  return fields;
}

// Our own, so that nothing we do can disturb PyTorch's. A handle is safe to share among threads.
cublasLtHandle_t handle_for_current_device() {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, cublasLtHandle_t>;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[runtime::current_device()];
  if (handle == nullptr) {
    const runtime::SetUpDuringCapture set_up;
    check(cublasLtCreate(&handle), "start");
  }
  return handle;
}

cudaDataType_t data_type(DType dtype) {
  constexpr std::array kTypes{CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

cudaDataType_t operand_type(const LinearProblem& problem) {
  return problem.quantize_x ? CUDA_R_8F_E4M3 : data_type(problem.dtype);
}

cublasComputeType_t compute_type(const LinearProblem& problem) {
  if (problem.dtype == DType::kFloat64) return CUBLAS_COMPUTE_64F;
  return problem.dtype == DType::kFloat32 && problem.allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                : CUBLAS_COMPUTE_32F;
}

cublasLtEpilogue_t epilogue(const LinearProblem& problem) {
  const bool bias = problem.has_bias();
  if (problem.activation == Activation::kRelu) {
    return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
  }
  if (problem.activation == Activation::kGeluTanh) {
    return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
  }
  return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

template <class Value>
void set(cublasLtMatmulDescOpaque_t& operation, cublasLtMatmulDescAttributes_t attribute,
         Value value) {
  check(cublasLtMatmulDescSetAttribute(&operation, attribute, static_cast<const void*>(&value),
                                       sizeof(value)),
        "describe the product");
}

void describe(cublasLtMatrixLayoutOpaque_t& matrix, cudaDataType_t type, std::int64_t rows,
              std::int64_t columns, const MatrixLayout& layout) {
  check(cublasLtMatrixLayoutInit(&matrix, type, layout.transposed ? rows : columns,
                                 layout.transposed ? columns : rows, layout.stride),
        "describe a matrix");
}

void repeat(cublasLtMatrixLayoutOpaque_t& matrix, std::int64_t count, std::int64_t stride) {
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check(cublasLtMatrixLayoutSetAttribute(&matrix, attribute, &value, sizeof(value)),
          "describe a batch");
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(count));
  set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride);
}

// Without a residual, the output stands in as the C that is multiplied by zero.
const MatrixLayout& addend_layout(const LinearProblem& problem) {
  return problem.has_residual() ? problem.residual : problem.out;
}

// When it sees that C is D and beta is 1, cuBLASLt rounds the product and lets TMA add that to the
// output: a second rounding, for 16 bits. Factors on the device keep it from seeing so.
bool may_hide_factors(const LinearProblem& problem) {
  return problem.has_residual() && size_bytes(problem.out_dtype) == 2;
}

// Room for those factors, in front of cuBLASLt's own workspace, which has to stay aligned.
std::size_t factor_bytes(const LinearProblem& problem) {
  return may_hide_factors(problem) ? 256 : 0;
}

// The SMs that are left over when a GPU is partitioned lie in pairs in different GPCs. cuBLASLt
// looks only at their number, and suggests clusters that then fail to launch.
bool has_only_pairs(const DeviceDescription& device) {
  return device.resident_clusters[2] > 0 && device.resident_clusters[kMaxClusterBlocks] == 0;
}

bool fits_a_pair(std::uint32_t cluster) {
  return cluster == CUBLASLT_CLUSTER_SHAPE_AUTO || cluster == CUBLASLT_CLUSTER_SHAPE_1x1x1 ||
         cluster == CUBLASLT_CLUSTER_SHAPE_2x1x1 || cluster == CUBLASLT_CLUSTER_SHAPE_1x2x1;
}

}  // namespace

bool can_fuse(const LinearProblem& problem, bool is_scaled) {
  const bool plain = !is_scaled && !problem.has_bias() && !problem.has_residual() &&
                     problem.activation == Activation::kNone;
  // cuBLASLt's 16-bit kernels for odd sizes and addresses round the sums before they add anything.
  if (!plain && !problem.is_aligned() && size_bytes(problem.out_dtype) == 2) return false;
  // It takes a bias in the output's type, and never checks its alignment.
  if (problem.has_bias() &&
      (problem.out_dtype != problem.dtype || !problem.bias.has_aligned_rows())) {
    return false;
  }
  if (problem.activation == Activation::kNone) return true;
  if (problem.has_residual()) return false;  // It would add that before the activation.
  // Its GELU is the tanh form, with a tanh that is good for 16 bits only.
  return problem.activation == Activation::kRelu ||
         (problem.activation == Activation::kGeluTanh && size_bytes(problem.out_dtype) == 2);
}

Matmul::Matmul(const LinearProblem& problem, const DeviceDescription& device,
               std::size_t max_workspace_bytes, const Batch& batch)
    : problem_(problem),
      max_workspace_bytes_(max_workspace_bytes - factor_bytes(problem)),
      has_only_pairs_(has_only_pairs(device)),
      handle_(handle_for_current_device()) {
  check(cublasLtMatmulDescInit(&operation_, compute_type(problem),
                               data_type(accumulator_dtype(problem.dtype))),
        "describe the product");
  set(operation_, CUBLASLT_MATMUL_DESC_TRANSA,
      problem.weight.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
  set(operation_, CUBLASLT_MATMUL_DESC_TRANSB, problem.x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(operation_, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue(problem));
  if (device.is_partition) set(operation_, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, device.sm_count);
  describe(weight_, operand_type(problem), problem.n, problem.k, problem.weight);
  describe(x_, operand_type(problem), problem.m, problem.k, problem.x);
  describe(residual_, data_type(problem.out_dtype), problem.m, problem.n, addend_layout(problem));
  describe(out_, data_type(problem.out_dtype), problem.m, problem.n, problem.out);
  if (problem.quantize_x) {
    set(operation_, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set(operation_, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    alignas(16) static constexpr float kNeverRead = 0;  // The heuristics want some address.
    set_row_scales(&kNeverRead, &kNeverRead);
  }
  if (batch.count > 1) {
    repeat(weight_, batch.count, batch.weight_stride);
    repeat(x_, batch.count, batch.x_stride);
    repeat(residual_, batch.count, batch.out_stride);
    repeat(out_, batch.count, batch.out_stride);
  }
}

std::vector<cublasLtMatmulHeuristicResult_t> Matmul::heuristics() const {
  // Offered any less, cuBLASLt all but stops splitting K in fp32 and fp64, at up to four times the
  // time, although those algorithms need only a few MB.
  constexpr std::size_t kAmpleWorkspaceBytes = 32 << 20;
  auto results = heuristics_within(std::max(kAmpleWorkspaceBytes, max_workspace_bytes_));
  std::erase_if(results,
                [&](const auto& each) { return each.workspaceSize > max_workspace_bytes_; });
  return results.empty() ? heuristics_within(max_workspace_bytes_) : results;
}

std::vector<cublasLtMatmulHeuristicResult_t> Matmul::heuristics_within(std::size_t bytes) const {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(cublasLtMatmulPreferenceInit(&preference), "take preferences");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
          "take preferences");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{bytes});
  // sound_split knows the 16-bit kernels only.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, problem_.quantize_x ? 0 : kAllowedReductions);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem_.weight.alignment_bytes);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem_.x.alignment_bytes);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, addend_layout(problem_).alignment_bytes);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem_.out.alignment_bytes);

  // cuBLASLt has no preference for the cluster's size, but suggests none larger than the SM count
  // target.
  cublasLtMatmulDescOpaque_t operation = operation_;
  if (has_only_pairs_) set(operation, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, 2);

  const runtime::SetUpDuringCapture set_up;
  std::vector<cublasLtMatmulHeuristicResult_t> results(kSuggestions);
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_, &operation, &weight_, &x_, &residual_, &out_,
                                     &preference, kSuggestions, results.data(), &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "suggest an algorithm");
  results.resize(found);
  return results;
}

std::vector<CublasLtPlan> Matmul::suggestions() const {
  std::vector<CublasLtPlan> plans;
  for (const cublasLtMatmulHeuristicResult_t& result : heuristics()) {
    const CublasLtPlan plan{with_sound_split(fields_of(result.algo), problem_.k)};
    if (std::ranges::find(plans, plan) == plans.end()) plans.push_back(plan);
  }
  return plans;
}

bool Matmul::select(const CublasLtPlan& plan) {
  if (plan.algorithm) return select_named(with_sound_split(*plan.algorithm, problem_.k));
  for (const cublasLtMatmulHeuristicResult_t& result : heuristics()) {
    const CublasLtPlan::Algorithm suggested = fields_of(result.algo);
    const CublasLtPlan::Algorithm sound = with_sound_split(suggested, problem_.k);
    if (sound == suggested && !has_only_pairs_) {
      algorithm_ = result.algo;
      workspace_bytes_ = result.workspaceSize;
      return workspace_bytes_ <= max_workspace_bytes_;
    }
    if (select_named(sound)) return true;
  }
  return false;
}

bool Matmul::select_named(const CublasLtPlan::Algorithm& fields) {
  const cudaDataType_t in = operand_type(problem_);
  const cudaDataType_t out = data_type(problem_.out_dtype);
  const runtime::SetUpDuringCapture set_up;
  if ((fields[kReductionField] & ~kAllowedReductions) != 0 ||
      (has_only_pairs_ && !fits_a_pair(fields[kClusterField])) ||
      cublasLtMatmulAlgoInit(
          handle_, compute_type(problem_), data_type(accumulator_dtype(problem_.dtype)), in, in,
          out, out, static_cast<int>(fields[kIdField]), &algorithm_) != CUBLAS_STATUS_SUCCESS) {
    return false;
  }
  for (std::size_t i = 1; i < fields.size(); ++i) {
    if (cublasLtMatmulAlgoConfigSetAttribute(&algorithm_, kAlgorithmFields[i].attribute, &fields[i],
                                             kAlgorithmFields[i].bytes) != CUBLAS_STATUS_SUCCESS) {
      return false;
    }
  }
  cublasLtMatmulHeuristicResult_t result{};
  if (!suits_alignment() ||
      cublasLtMatmulAlgoCheck(handle_, &operation_, &weight_, &x_, &residual_, &out_, &algorithm_,
                              &result) != CUBLAS_STATUS_SUCCESS) {
    return false;
  }
  workspace_bytes_ = result.workspaceSize;
  return workspace_bytes_ <= max_workspace_bytes_;
}

// cublasLtMatmulAlgoCheck sees no addresses, so it cannot tell.
bool Matmul::suits_alignment() const {
  const auto suits = [&](cublasLtMatmulAlgoCapAttributes_t attribute, const MatrixLayout& layout) {
    int needed_bytes = 0;
    std::size_t written = 0;
    check(cublasLtMatmulAlgoCapGetAttribute(&algorithm_, attribute, &needed_bytes,
                                            sizeof(needed_bytes), &written),
          "describe an algorithm");
    return layout.alignment_bytes >= needed_bytes;
  };
  return suits(CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES, problem_.weight) &&
         suits(CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_B_BYTES, problem_.x) &&
         suits(CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_C_BYTES, addend_layout(problem_)) &&
         suits(CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_D_BYTES, problem_.out);
}

std::size_t Matmul::workspace_bytes() const { return factor_bytes(problem_) + workspace_bytes_; }

void Matmul::set_row_scales(const float* of_weight, const float* of_x) {
  set(operation_, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, of_weight);
  set(operation_, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, of_x);
}

Matmul Matmul::with_row_scales(const float* of_weight, const float* of_x) const {
  Matmul scaled = *this;
  scaled.set_row_scales(of_weight, of_x);
  return scaled;
}

void Matmul::launch(const LinearPointers& pointers, void* workspace, cudaStream_t stream,
                    GemmFactors factors) const {
  cublasLtMatmulDescOpaque_t operation = operation_;  // Threads differ in what is set here.
  if (problem_.has_bias()) set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias);
  if (!problem_.has_residual()) factors.beta = 0;
  const DeviceFactors floats{static_cast<float>(factors.alpha), static_cast<float>(factors.beta)};
  const auto addresses = [](const auto& of) {
    return std::pair<const void*, const void*>(&of.alpha, &of.beta);
  };
  auto [alpha, beta] = problem_.dtype == DType::kFloat64 ? addresses(factors) : addresses(floats);
  if (may_hide_factors(problem_) && pointers.residual == pointers.out && floats.beta == 1) {
    auto* const hidden = static_cast<DeviceFactors*>(workspace);
    launch_store_factors(hidden, floats, stream);
    set(operation, CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
    std::tie(alpha, beta) = addresses(*hidden);
  }
  check(cublasLtMatmul(handle_, &operation, alpha, pointers.weight, &weight_, pointers.x, &x_, beta,
                       problem_.has_residual() ? pointers.residual : pointers.out, &residual_,
                       pointers.out, &out_, &algorithm_,
                       static_cast<char*>(workspace) + factor_bytes(problem_), workspace_bytes_,
                       stream),
        "multiply");
}

}  // namespace cublaslt
}  // namespace torch_ops
