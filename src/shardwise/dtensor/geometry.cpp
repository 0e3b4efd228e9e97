#include "shardwise/dtensor/geometry.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardwise::dtensor {

Geometry Geometry::of(const at::Tensor& tensor) {
  return {c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides()), tensor.storage_offset(),
          tensor.is_conj(), tensor.is_neg()};
}

Geometry Geometry::dense(at::IntArrayRef sizes, at::IntArrayRef order) {
  Geometry geometry{c10::DimVector(sizes), c10::DimVector(sizes.size())};
  std::int64_t stride = 1;
  for (std::int64_t i = std::ssize(sizes) - 1; i >= 0; --i) {
    const std::int64_t dim = order.empty() ? i : order[i];
    geometry.strides[dim] = stride;
    stride *= std::max<std::int64_t>(sizes[dim], 1);
  }
  return geometry;
}

Shape memory_order(const at::Tensor& tensor) {
  return tensor.is_contiguous() ? Shape() : memory_order(tensor.strides());
}

Shape memory_order(at::IntArrayRef strides) {
  if (std::ranges::count(strides, 0) > 0) return {};
  Shape order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](auto dim) { return strides[dim]; });
  return order;
}

bool is_in_order(const at::Tensor& tensor, at::IntArrayRef order) {
  return order.empty() ? tensor.is_contiguous()
                       : has_strides(tensor, Geometry::dense(tensor.sizes(), order).strides);
}

bool has_strides(const at::Tensor& tensor, at::IntArrayRef strides) {
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    if (tensor.sizes()[dim] > 1 && tensor.strides()[dim] != strides[dim])
      return tensor.numel() == 0;
  }
  return true;
}

bool may_overlap(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  c10::SmallVector<std::pair<std::int64_t, std::int64_t>, 5> steps;  // Stride and size.
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) steps.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::ranges::sort(steps);
  std::int64_t reach = 0;
  for (const auto& [stride, size] : steps) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

at::Tensor copy_in_order(const at::Tensor& tensor, at::IntArrayRef order) {
  return copy_with_strides(tensor, Geometry::dense(tensor.sizes(), order).strides);
}

at::Tensor copy_with_strides(const at::Tensor& tensor, at::IntArrayRef strides) {
  at::Tensor copy = at::empty_strided(tensor.sizes(), strides, tensor.options());
  // ATen refuses to write to an expanded dimension, so only its first index is copied.
  at::Tensor destination = copy;
  at::Tensor source = tensor;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (strides[dim] != 0) continue;
    destination = destination.slice(dim, 0, 1);
    source = source.slice(dim, 0, 1);
  }
  destination.copy_(source);
  return copy;
}

}  // namespace shardwise::dtensor
