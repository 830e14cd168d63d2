#include "ops/gemm/packed/unpack.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include <algorithm>

#include "ops/binding/parallel.h"
#include "ops/binding/tensor_layout.h"
#include "ops/gemm/packed/call.h"
#ifdef TORCH_OPS_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/binding/launching_cuda.h"
#include "torch_ops/gemm.h"
#endif

namespace torch_ops::ops::linear {
namespace {

template <class Element>
void unpack_strip(const packed::Decoder<Element>& decoder, std::int64_t strip) {
  using packed::kChunkColumns;
  const packed::Range columns = decoder.job().columns;
  for (std::int64_t row = strip * packed::kStripRows; row < (strip + 1) * packed::kStripRows;
       ++row) {
    if (!decoder.job().rows.contains(row)) continue;
    Element* to = decoder.destination(row, columns.begin);
    std::int64_t column = columns.begin;
    for (; column + kChunkColumns <= columns.end; column += kChunkColumns) {
      to = std::copy_n(decoder.chunk(row, column).values, kChunkColumns, to);
    }
    if (column < columns.end)
      std::copy_n(decoder.chunk(row, column).values, columns.end - column, to);
  }
  constexpr int kSpanColumns = packed::kSpanTiles * packed::kTileColumns;
  for (std::int64_t span = columns.begin / kSpanColumns; span * kSpanColumns < columns.end;
       ++span) {
    for (std::int64_t index = 0; index < decoder.escape_capacity(); ++index) {
      decoder.write_escape(strip, span, index, columns);
    }
  }
}

template <class Element>
void unpack_on_cpu(const packed::Unpacking& job) {
  const packed::Decoder<Element> decoder(job);
  const std::int64_t strips_per_task = ceil_div(2048, job.columns.size());
  const std::int64_t first = job.rows.begin / packed::kStripRows;
  const std::int64_t strips = ceil_div(job.rows.end, packed::kStripRows) - first;
  for_each_range_in_parallel(strips, strips_per_task, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t strip = begin; strip < end; ++strip) unpack_strip(decoder, first + strip);
  });
}

Tensor unpack_whole(const UnpackCall& call) {
  call.check();
  Tensor out = call.empty_result();
  Unpacker(call.weight, call.format, call.dtype, /*is_relative=*/false)
      .write_values({0, out.size(0)}, {0, out.size(1)}, out);
  return out;
}

}  // namespace

Unpacker::Unpacker(const Tensor& weight, at::IntArrayRef format, at::ScalarType dtype,
                   bool is_relative)
    : bytes_(aligned_and_contiguous(weight)), layout_(layout_of(format)), dtype_(dtype) {
  if (!is_relative || layout_.is_lossless()) return;
  row_factors_ = bytes_.narrow(0, layout_.rows_offset(), 4 * layout_.n).view(at::kFloat);
  const float gain = packed::relative_gain(layout_.format, to_dtype(dtype));
  if (gain != 1) row_factors_ = row_factors_.mul(1 / gain);
}

Tensor Unpacker::values(packed::Range rows, packed::Range columns) const {
  Tensor out = at::empty_strided({rows.size(), columns.size()},
                                 {round_up(columns.size(), packed::kChunkColumns), 1},
                                 bytes_.options().dtype(dtype_));
  write_values(rows, columns, out);
  return out;
}

void Unpacker::write_values(packed::Range rows, packed::Range columns, const Tensor& out) const {
  if (out.numel() == 0) return;
  const packed::Unpacking job{.layout = layout_,
                              .weight = bytes_.const_data_ptr(),
                              .weight_bytes = bytes_.numel(),
                              .rows = rows,
                              .columns = columns,
                              .dtype = to_dtype(dtype_),
                              .is_relative = row_factors_.defined(),
                              .out = out.mutable_data_ptr(),
                              .out_stride = out.stride(0)};
#ifdef TORCH_OPS_WITH_CUDA
  if (out.is_cuda()) {
    const c10::cuda::CUDAGuard device(out.device());
    naming_the_op(UnpackCall::kName,
                  [&] { launch_unpack(job, c10::cuda::getCurrentCUDAStream()); });
    return;
  }
#endif
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype_, "unpack",
                                  [&] { unpack_on_cpu<scalar_t>(job); });
}

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) { implement<UnpackCall, unpack_whole>(library); }

#ifdef TORCH_OPS_WITH_CUDA
TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) { implement<UnpackCall, unpack_whole>(library); }
#endif

}  // namespace torch_ops::ops::linear
