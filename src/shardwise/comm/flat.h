#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include "shardwise/kernels/dtype.h"
#include "shardwise/shm/bytes.h"

namespace shardwise::comm {

// Complex numbers travel as pairs of reals, and dtypes that the loops do not know as bytes.
kernels::DType wire_dtype(const at::Tensor& tensor);

// A CPU tensor of any strides as contiguous bytes: its own memory if it can be, or else a copy.
class Flat {
 public:
  enum Use : std::uint8_t { kRead, kWritten, kUpdated };

  // In a dry run the tensor is checked but not copied, and only the size of its bytes is right.
  Flat(const at::Tensor& tensor, Use use, bool is_dry_run = false);

  kernels::DType dtype() const { return wire_dtype(flat_); }

  shm::Input input() const {
    return {static_cast<const std::byte*>(flat_.const_data_ptr()), flat_.nbytes()};
  }
  shm::Output output() const {
    return {static_cast<std::byte*>(flat_.mutable_data_ptr()), flat_.nbytes()};
  }

  // Carries what was written to a copy over to the tensor.
  void write_back() const;

 private:
  at::Tensor flat_;
  at::Tensor destination_;  // Undefined if there is nothing to carry over.
};

}  // namespace shardwise::comm
