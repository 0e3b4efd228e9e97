#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include <ATen/core/Tensor.h>

#include "shardwise/kernels/dtype.h"

namespace shardwise {

// The vector loops' name for `dtype`, if they compute with it.
std::optional<kernels::DType> loop_dtype(at::ScalarType dtype);

// A contiguous tensor at the start of `storage`. It is no view of any other, as autograd sees it.
at::Tensor tensor_over(c10::Storage storage, at::IntArrayRef shape, at::ScalarType dtype);

// The memory of a contiguous CPU tensor.
inline std::span<const std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()};
}

inline std::span<std::byte> writable_bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes()};
}

// A storage over the memory of a contiguous tensor, which it keeps alive. It has no allocator, so
// nothing resizes or offloads it.
c10::Storage borrow_storage(const at::Tensor& tensor);

// Storage whose memory can be given back and taken again while tensors keep pointing at it, such
// as those that autograd has saved.
class RevocableStorage {
 public:
  // The contents are undefined after `revoke`, or if the size has changed.
  const c10::Storage& grant(std::size_t bytes, at::Device device);
  // Until the next `grant`, reading raises `reason`.
  void revoke(const char* reason);

 private:
  c10::Storage storage_;
  c10::Allocator* allocator_ = nullptr;
};

}  // namespace shardwise
