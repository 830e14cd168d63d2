// Complex numbers with the plain four-product multiplication. cuda::std::complex also recovers
// infinities from NaN, at several times the instructions.
#pragma once

namespace torch_ops::device {

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real real;
  Real imaginary;

  __device__ __forceinline__ Complex& operator+=(Complex other) {
    real += other.real;
    imaginary += other.imaginary;
    return *this;
  }

  friend __device__ __forceinline__ Complex operator*(Complex a, Complex b) {
    return {fma(a.real, b.real, -a.imaginary * b.imaginary),
            fma(a.real, b.imaginary, a.imaginary * b.real)};
  }
};

template <class T>
inline constexpr bool kIsComplex = false;
template <class Real>
inline constexpr bool kIsComplex<Complex<Real>> = true;

// a * b + c, spelled out so that every kernel rounds it alike.
template <class T>
__device__ __forceinline__ T multiply_add(T a, T b, T c) {
  if constexpr (kIsComplex<T>) {
    return {fma(a.real, b.real, fma(-a.imaginary, b.imaginary, c.real)),
            fma(a.real, b.imaginary, fma(a.imaginary, b.real, c.imaginary))};
  } else {
    return fma(a, b, c);
  }
}

}  // namespace torch_ops::device
