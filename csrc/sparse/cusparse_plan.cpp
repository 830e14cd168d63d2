#include <cusparse.h>

#include <array>
#include <map>
#include <mutex>

#include "torch_ops/core/error.h"
#include "torch_ops/runtime/context.h"
#include "torch_ops/sparse.h"

namespace torch_ops::sparse {
namespace {

constexpr auto kPlain = CUSPARSE_OPERATION_NON_TRANSPOSE;
// The fastest for SpMV on all the benchmark's large matrices, and for SpMM on most.
constexpr auto kSpmvAlgorithm = CUSPARSE_SPMV_CSR_ALG1;
constexpr auto kSpmmAlgorithm = CUSPARSE_SPMM_CSR_ALG2;

void check(cusparseStatus_t status, const char* action) {
  require(status == CUSPARSE_STATUS_SUCCESS, "cuSPARSE could not ", action, ": ",
          cusparseGetErrorName(status));
}

// The sole use of the current device's handle, which has one stream at a time. It is our own, so
// that nothing we do can disturb PyTorch's.
class HandleLease {
 public:
  explicit HandleLease(cudaStream_t stream) : lock_(mutex()) {
    static auto& handles = *new std::map<int, cusparseHandle_t>;
    cusparseHandle_t& handle = handles[runtime::current_device()];
    if (handle == nullptr) check(cusparseCreate(&handle), "start");
    check(cusparseSetStream(handle, stream), "take the stream");
    handle_ = handle;
  }

  [[nodiscard]] cusparseHandle_t get() const { return handle_; }

 private:
  static std::mutex& mutex() {
    static std::mutex instance;
    return instance;
  }

  std::scoped_lock<std::mutex> lock_;
  runtime::SetUpDuringCapture set_up_;
  cusparseHandle_t handle_;
};

cudaDataType_t data_type(ValueType type) {
  if (type.is_complex) return type.part == DType::kFloat32 ? CUDA_C_32F : CUDA_C_64F;
  constexpr std::array kTypes{CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F};
  return kTypes.at(static_cast<std::size_t>(type.part));
}

// In the sums' type. A real number is the first half of a complex one.
class Factor {
 public:
  Factor(std::complex<double> value, ValueType type)
      : wide_(value), narrow_(value), is_wide_(type.part == DType::kFloat64) {}

  [[nodiscard]] const void* get() const {
    return is_wide_ ? static_cast<const void*>(&wide_) : &narrow_;
  }

 private:
  std::complex<double> wide_;
  std::complex<float> narrow_;
  bool is_wide_;
};

template <class Descriptor, auto kDestroy>
struct Owned {
  Descriptor handle = nullptr;

  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle != nullptr) kDestroy(handle);
  }
};

// What differs between SpMV and SpMM. Their three calls each share one list of arguments.
struct WithVectors {
  using Dense = Owned<cusparseDnVecDescr_t, cusparseDestroyDnVec>;
  static constexpr auto kBufferSize = cusparseSpMV_bufferSize;
  static constexpr auto kPreprocess = cusparseSpMV_preprocess;
  static constexpr auto kMultiply = cusparseSpMV;
  static constexpr auto kSetValues = cusparseDnVecSetValues;

  static cusparseStatus_t create(Dense& dense, std::int64_t rows, std::int64_t /*width*/,
                                 void* data, cudaDataType_t type) {
    return cusparseCreateDnVec(&dense.handle, rows, data, type);
  }
  static cusparseStatus_t call(auto function, cusparseHandle_t handle, auto last,
                               auto... operands) {
    return function(handle, kPlain, operands..., kSpmvAlgorithm, last);
  }
};

struct WithMatrices {
  using Dense = Owned<cusparseDnMatDescr_t, cusparseDestroyDnMat>;
  static constexpr auto kBufferSize = cusparseSpMM_bufferSize;
  static constexpr auto kPreprocess = cusparseSpMM_preprocess;
  static constexpr auto kMultiply = cusparseSpMM;
  static constexpr auto kSetValues = cusparseDnMatSetValues;

  static cusparseStatus_t create(Dense& dense, std::int64_t rows, std::int64_t width, void* data,
                                 cudaDataType_t type) {
    return cusparseCreateDnMat(&dense.handle, rows, width, width, data, type, CUSPARSE_ORDER_ROW);
  }
  static cusparseStatus_t call(auto function, cusparseHandle_t handle, auto last,
                               auto... operands) {
    return function(handle, kPlain, kPlain, operands..., kSpmmAlgorithm, last);
  }
};

template <class Kind>
class Plan final : public CusparsePlan {
 public:
  Plan(const Csr& csr, const Product& product) : type_(product.type) {
    const auto writable = [](const void* data) { return const_cast<void*>(data); };
    const Shape& shape = csr.shape;
    const auto index_type = csr.columns.is_64_bit ? CUSPARSE_INDEX_64I : CUSPARSE_INDEX_32I;
    check(cusparseCreateCsr(&matrix_.handle, shape.rows, shape.columns, shape.entries,
                            writable(csr.row_starts.data), writable(csr.columns.data),
                            writable(product.values), index_type, index_type,
                            CUSPARSE_INDEX_BASE_ZERO, data_type(type_)),
          "describe the matrix");
    check(
        Kind::create(x_, shape.columns, product.width, writable(product.x.data), data_type(type_)),
        "describe x");
    check(
        Kind::create(out_, shape.rows, product.width, product.out.data, data_type(type_.of_sums())),
        "describe the result");
    check(call(Kind::kBufferSize, HandleLease(nullptr), 1, 1, &buffer_bytes_), "size its buffer");
  }

  [[nodiscard]] std::size_t buffer_bytes() const override { return buffer_bytes_; }

  void preprocess(void* buffer, cudaStream_t stream) override {
    check(call(Kind::kPreprocess, HandleLease(stream), 1, 1, buffer), "preprocess the matrix");
  }

  void launch(const Product& product, void* buffer, cudaStream_t stream) override {
    const HandleLease lease(stream);  // It guards the descriptors too.
    check(cusparseSpMatSetValues(matrix_.handle, const_cast<void*>(product.values)),
          "take the values");
    check(Kind::kSetValues(x_.handle, const_cast<void*>(product.x.data)), "take x");
    check(Kind::kSetValues(out_.handle, product.out.data), "take the result");
    check(call(Kind::kMultiply, lease, product.alpha, product.beta, buffer), "multiply");
  }

 private:
  cusparseStatus_t call(auto function, const HandleLease& lease, std::complex<double> alpha,
                        std::complex<double> beta, auto last) const {
    return Kind::call(function, lease.get(), last, Factor(alpha, type_).get(), matrix_.handle,
                      x_.handle, Factor(beta, type_).get(), out_.handle,
                      data_type(type_.of_sums()));
  }

  ValueType type_;
  Owned<cusparseSpMatDescr_t, cusparseDestroySpMat> matrix_;
  Kind::Dense x_;
  Kind::Dense out_;
  std::size_t buffer_bytes_ = 0;
};

}  // namespace

std::unique_ptr<CusparsePlan> CusparsePlan::make(const Csr& csr, const Product& product) {
  if (product.width == 1) return std::make_unique<Plan<WithVectors>>(csr, product);
  return std::make_unique<Plan<WithMatrices>>(csr, product);
}

}  // namespace torch_ops::sparse
