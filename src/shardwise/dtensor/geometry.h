#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include "shardwise/layout/placement.h"

namespace shardwise::dtensor {

// How a tensor's elements lie in memory, and whether they are conjugated or negated as they are
// read.
struct Geometry {
  static Geometry of(const at::Tensor& tensor);
  // Dense, with the dimensions in `order` from outermost to innermost; contiguous if it is empty.
  static Geometry dense(at::IntArrayRef sizes, at::IntArrayRef order = {});

  c10::DimVector sizes;
  c10::DimVector strides;
  std::int64_t offset = 0;
  bool is_conj = false;
  bool is_neg = false;
};

// The dimensions from outermost to innermost in memory. The result is empty, which stands for
// their own order, for a tensor that is contiguous or expanded.
Shape memory_order(const at::Tensor& tensor);
Shape memory_order(at::IntArrayRef strides);

// Whether `tensor` is dense, with its dimensions in `order`.
bool is_in_order(const at::Tensor& tensor, at::IntArrayRef order);

// Whether `strides` put each element where it is. Those of dimensions of size 1 do not matter.
bool has_strides(const at::Tensor& tensor, at::IntArrayRef strides);

// Whether two elements could lie at one address, as after expand() or unfold().
bool may_overlap(const at::Tensor& tensor);

// Both return a copy. Elements that `strides` put at one address must be equal.
at::Tensor copy_in_order(const at::Tensor& tensor, at::IntArrayRef order);
at::Tensor copy_with_strides(const at::Tensor& tensor, at::IntArrayRef strides);

}  // namespace shardwise::dtensor
