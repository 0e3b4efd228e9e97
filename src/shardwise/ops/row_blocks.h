#pragma once

// Runs the vector loops of kernels/ over the rows of contiguous CPU tensors, on all threads.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include "shardwise/device/memory.h"
#include "shardwise/kernels/matrix.h"

namespace shardwise::ops {

// Where this is false, an operator computes its result with ATen ops.
inline bool has_vector_loop(const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  return tensor.is_cpu() && tensor.dim() > 0 &&
         (dtype == at::kBFloat16 || dtype == at::kFloat || dtype == at::kDouble);
}

// Rows that one thread takes. Their number is fixed, so that sums do not depend on the threads.
struct RowBlock {
  static constexpr std::int64_t kRows = 64;

  // Where the block starts in a contiguous tensor that has `all_rows` rows.
  const void* in(const at::Tensor& tensor) const {
    return static_cast<const std::byte*>(tensor.const_data_ptr()) + offset_in(tensor);
  }
  void* out(const at::Tensor& tensor) const {
    return static_cast<std::byte*>(tensor.mutable_data_ptr()) + offset_in(tensor);
  }
  std::size_t offset_in(const at::Tensor& tensor) const {
    return tensor.nbytes() / all_rows * index * kRows;
  }

  std::int64_t index;
  std::int64_t all_rows;
  kernels::Matrix shape;
};

inline std::int64_t count_rows(const at::Tensor& tensor) {
  return tensor.numel() == 0 ? 0 : tensor.numel() / tensor.size(-1);
}

inline std::int64_t count_row_blocks(const at::Tensor& tensor) {
  return at::divup(count_rows(tensor), RowBlock::kRows);
}

template <class Loop>
void for_row_blocks(const at::Tensor& tensor, const Loop& loop) {
  const std::int64_t rows = count_rows(tensor);
  const kernels::DType dtype = loop_dtype(tensor.scalar_type()).value();
  at::parallel_for(0, count_row_blocks(tensor), 1, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t index = first; index < last; ++index) {
      const std::int64_t own = std::min(RowBlock::kRows, rows - (index * RowBlock::kRows));
      loop(RowBlock{index, rows, {own, tensor.size(-1), dtype}});
    }
  });
}

}  // namespace shardwise::ops
