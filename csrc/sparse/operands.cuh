// A Product as its kernels take it, and where their sums go.
#pragma once

#include "sparse/value_type.cuh"
#include "torch_ops/device/pack.cuh"

namespace torch_ops::sparse {

// Half of an H100's L2, whose two sides each keep a copy of what their SMs read.
inline constexpr std::int64_t kResidentBytes = 25 << 20;

// Of a tile's entries, by their places in shared memory.
struct Slots {
  int begin;
  int end;

  __device__ __forceinline__ int size() const { return end - begin; }
};

template <class T>
struct Operands {
  using Sum = ValueSum<T>;

  Pattern pattern;
  const T* values;
  std::int64_t width;
  const T* x;
  std::uint32_t x_stride_bytes;  // So that a gather's address is one instruction.
  DenseRows<const T> y;
  DenseRows<T> out;
  // Two rows for each tile: its piece of the split row that it closes, and of the one it leaves
  // open.
  Sum* partials;
  Sum alpha;
  Sum beta;
  bool conjugate;
  // What is too large to stay in L2 should not push x out of there.
  bool matrix_is_streamed;
  bool out_is_streamed;

  Operands(const Product& product, void* workspace)
      : pattern(product.pattern),
        values(static_cast<const T*>(product.values)),
        width(product.width),
        x(static_cast<const T*>(product.x.data)),
        x_stride_bytes(product.x.stride * sizeof(T)),
        y{static_cast<const T*>(product.y.data), product.y.stride},
        out{static_cast<T*>(product.out.data), product.out.stride},
        partials(static_cast<Sum*>(workspace)),
        alpha(to_sum(product.alpha)),
        beta(to_sum(product.beta)),
        conjugate(product.conjugate),
        matrix_is_streamed(pattern.shape.entries * (sizeof(T) + 2) > kResidentBytes),
        out_is_streamed(pattern.shape.rows * width * sizeof(T) > kResidentBytes) {}

  __device__ __forceinline__ Sum as_factor(T value) const {
    if constexpr (kIsComplex<T>) value.imaginary *= conjugate ? -1 : 1;
    return value;
  }

  __device__ __forceinline__ Sum* partial(std::int64_t tile, bool is_open) const {
    return partials + (2 * tile + is_open) * width;
  }

  template <int kWidth>
  __device__ __forceinline__ void store_row(std::int64_t row, std::int64_t column,
                                            const Pack<Sum, kWidth>& sums) const {
    Pack<T, kWidth> results{};
    if (y.data != nullptr) results = load_pack<T, kWidth>(y.data + row * y.stride + column);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Sum scaled = alpha * sums.values[i];
      results.values[i] =
          y.data != nullptr ? multiply_add<Sum>(beta, results.values[i], scaled) : scaled;
    }
    store_pack(out.data + row * out.stride + column, results, out_is_streamed);
  }

  template <int kWidth>
  __device__ __forceinline__ void store_piece(std::int64_t index, const Tile& tile, int piece,
                                              std::int64_t column,
                                              const Pack<Sum, kWidth>& sums) const {
    const bool is_open = tile.ends_inside_row && piece == tile.pieces - 1;
    if (!is_open && (piece > 0 || tile.start.tiles_into_row == 0)) {
      return store_row(tile.start.row + piece, column, sums);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) partial(index, is_open)[column + i] = sums.values[i];
  }

 private:
  static Sum to_sum(std::complex<double> number) {
    if constexpr (kIsComplex<T>) {
      using Real = decltype(T::real);
      return {static_cast<Real>(number.real()), static_cast<Real>(number.imag())};
    } else {
      return static_cast<Sum>(number.real());
    }
  }
};

}  // namespace torch_ops::sparse
