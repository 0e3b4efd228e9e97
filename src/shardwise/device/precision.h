#pragma once

#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>

namespace shardwise {

// What autocast would make of `tensor` for a matrix product. With autocast off, its own dtype.
inline at::ScalarType dtype_under_autocast(const at::Tensor& tensor) {
  const at::DeviceType device = tensor.device().type();
  const bool is_cast = at::autocast::is_autocast_available(device) &&
                       at::autocast::is_autocast_enabled(device) &&
                       tensor.scalar_type() != at::kDouble;
  return is_cast ? at::autocast::get_autocast_dtype(device) : tensor.scalar_type();
}

// Returns a float narrower than fp32 as fp32, and any other tensor as it is.
inline at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(at::toOpMathType(tensor.scalar_type()));
}

// A contiguous tensor of `wide`'s values, in the dtype of `like`.
inline at::Tensor narrowed(const at::Tensor& wide, const at::Tensor& like) {
  return wide.to(like.scalar_type()).contiguous();
}

}  // namespace shardwise
