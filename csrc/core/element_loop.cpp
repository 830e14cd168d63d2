#include "torch_ops/core/element_loop.h"

#include <algorithm>
#include <vector>

#include "torch_ops/core/error.h"

namespace torch_ops {

ElementLoop ElementLoop::flat(std::int64_t count) {
  ElementLoop loop;
  loop.count = loop.dims[0].size = count;
  return loop;
}

ElementLoop ElementLoop::over(Sizes sizes, Sizes out_strides, Sizes x_strides, Sizes y_strides) {
  std::vector<Dim> given;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 0) return flat(0);
    if (sizes[i] > 1) given.push_back({sizes[i], {out_strides[i], x_strides[i], y_strides[i]}});
  }
  if (given.empty()) return flat(1);
  std::ranges::sort(given, {}, [](const Dim& dim) { return dim.stride.out; });

  ElementLoop loop = flat(given.front().size);
  loop.dims[0] = given.front();
  for (const Dim& dim : std::span(given).subspan(1)) {
    Dim& inner = loop.dims[loop.depth - 1];
    const ElementOffsets past_inner{inner.size * inner.stride.out, inner.size * inner.stride.x,
                                    inner.size * inner.stride.y};
    if (dim.stride == past_inner) {
      inner.size *= dim.size;
    } else {
      require(loop.depth < kMaxDims, "expected at most ", kMaxDims,
              " dimensions whose strides do not merge, got more");
      loop.dims[loop.depth++] = dim;
    }
    loop.count *= dim.size;
  }
  return loop;
}

bool ElementLoop::divides_into_packs(int width) const {
  return dims[0].stride == ElementOffsets{1, 1, 1} && divides_into_packs_or_repeats(width);
}

bool ElementLoop::divides_into_packs_or_repeats(int width) const {
  const auto has_runs = [&](std::int64_t ElementOffsets::* operand) {
    const auto keeps_alignment = [&](const Dim& dim) { return dim.stride.*operand % width == 0; };
    return dims[0].stride.*operand == 1 && std::all_of(dims + 1, dims + depth, keeps_alignment);
  };
  return dims[0].size % width == 0 && has_runs(&ElementOffsets::out) &&
         (dims[0].stride.x == 0 || has_runs(&ElementOffsets::x)) &&
         (dims[0].stride.y == 0 || has_runs(&ElementOffsets::y));
}

ElementLoop ElementLoop::in_packs(int width) const {
  ElementLoop loop = *this;
  loop.count /= width;
  loop.dims[0].size /= width;
  for (int dim = 1; dim < depth; ++dim) {
    ElementOffsets& stride = loop.dims[dim].stride;
    stride.out /= width;
    if (dims[0].stride.x != 0) stride.x /= width;
    if (dims[0].stride.y != 0) stride.y /= width;
  }
  return loop;
}

PackedRange PackedRange::of(std::int64_t count, int width, int lead) {
  const std::int64_t begin = round_up(lead + width, width) - lead;
  const std::int64_t end = (lead + count - width) / width * width - lead;
  if (end <= begin) return {.count = count};
  return {-lead, begin, end, count};
}

}  // namespace torch_ops
