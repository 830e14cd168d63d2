#include "torch_ops/core/blas1/host_vectors.h"

#include <algorithm>
#include <cstring>

#include "torch_ops/core/error.h"

namespace torch_ops {
namespace {

template <class Function>
auto with_real_type(DType dtype, Function function) {
  require(size_bytes(dtype) >= 4, "expected host vectors of float32 or float64");
  return dtype == DType::kFloat32 ? function(float{}) : function(double{});
}

template <class Real>
Real element(const HostVector& vector, std::int64_t index) {
  Real value;
  std::memcpy(&value, vector.data + index * vector.stride_bytes, sizeof(Real));
  return value;
}

// Pairwise, so that the error grows with the logarithm of the length.
template <class Real>
double pairwise_dot(const HostVectors& vectors) {
  if (vectors.count > 512) {
    const std::int64_t half = vectors.count / 2;
    return pairwise_dot<Real>(vectors.slice(0, half)) +
           pairwise_dot<Real>(vectors.slice(half, vectors.count));
  }
  double sum = 0;
  for (std::int64_t i = 0; i < vectors.count; ++i) {
    sum += double{element<Real>(vectors.x, i)} * element<Real>(vectors.y, i);
  }
  return sum;
}

}  // namespace

HostVectors HostVectors::slice(std::int64_t first, std::int64_t most) const {
  HostVectors part = *this;
  part.count = std::min(most, count - first);
  part.x.data += first * x.stride_bytes;
  if (has_y()) part.y.data += first * y.stride_bytes;
  return part;
}

void HostVectors::gather(const HostVector& vector, void* destination) const {
  with_real_type(dtype, [&]<class Real>(Real) {
    if (vector.stride_bytes == sizeof(Real)) {
      std::memcpy(destination, vector.data, count * sizeof(Real));
      return;
    }
    for (std::int64_t i = 0; i < count; ++i) {
      static_cast<Real*>(destination)[i] = element<Real>(vector, i);
    }
  });
}

void axpy_on_cpu(const HostVectors& vectors, double a, void* out) {
  with_real_type(vectors.dtype, [&]<class Real>(Real) {
    // As on the GPU, a takes the vectors' type, and a product of floats is not rounded by itself.
    const double factor = static_cast<Real>(a);
    for (std::int64_t i = 0; i < vectors.count; ++i) {
      const double product = factor * element<Real>(vectors.x, i);
      static_cast<Real*>(out)[i] =
          static_cast<Real>(vectors.has_y() ? product + element<Real>(vectors.y, i) : product);
    }
  });
}

double dot_on_cpu(const HostVectors& vectors) {
  return with_real_type(vectors.dtype,
                        [&]<class Real>(Real) { return pairwise_dot<Real>(vectors); });
}

}  // namespace torch_ops
