#pragma once

// What the operators on a language model's head share. They take its rows a chunk at a time, so
// that the logits never exist all at once.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include <ATen/Parallel.h>

#include "shardwise/kernels/cross_entropy.h"
#include "shardwise/ops/define.h"
#include "shardwise/ops/row_blocks.h"
#include "shardwise/plan/logit_chunks.h"

namespace shardwise::ops {

inline void check_head(const char* name, const at::Tensor& hidden, const at::Tensor& weight,
                       const at::Tensor& bias, const at::Tensor& labels,
                       std::optional<double> softcap) {
  check_floats(name, hidden, {weight, bias});
  TORCH_CHECK_VALUE(hidden.dim() > 0 && weight.dim() == 2 && weight.sym_size(0) > 0 &&
                        weight.sym_size(1) == hidden.sym_size(-1) &&
                        labels.sym_sizes() == hidden.sym_sizes().slice(0, hidden.dim() - 1),
                    name, " takes [..., features], [classes, features] and labels [...], got ",
                    hidden.sym_sizes(), ", ", weight.sym_sizes(), " and ", labels.sym_sizes());
  TORCH_CHECK_TYPE(labels.scalar_type() == at::kLong, "labels must be int64, got ", labels.dtype());
  TORCH_CHECK_VALUE(labels.is_cpu() || labels.device() == hidden.device(),
                    "labels must be on the CPU or on ", hidden.device(), ", got ", labels.device());
  TORCH_CHECK_VALUE(softcap.value_or(1) > 0, "softcap must be positive, got ", softcap.value());
}

// Nearly equal runs of rows. There is one even for no rows.
class HeadChunks {
 public:
  HeadChunks(std::int64_t rows, std::int64_t classes, std::optional<std::int64_t> chunk_logits,
             at::Device device)
      : rows_(rows) {
    const std::int64_t logits = chunk_logits.value_or(logits_in_a_chunk(!device.is_cpu()));
    count_ =
        std::max<std::int64_t>(at::divup(rows, std::max<std::int64_t>(logits / classes, 1)), 1);
  }

  std::int64_t count() const { return count_; }

  at::Tensor of(const at::Tensor& tensor, std::int64_t index) const {
    return tensor.slice(0, index * rows_ / count_, (index + 1) * rows_ / count_);
  }

 private:
  std::int64_t rows_;
  std::int64_t count_;
};

// Calls `loop(row, logits)` for each row of a head's `outputs`, on all threads.
template <class Loop>
void for_rows_of_logits(const at::Tensor& outputs, double logit_scale,
                        std::optional<double> softcap, const Loop& loop) {
  auto* const rows = static_cast<std::byte*>(outputs.mutable_data_ptr());
  const kernels::DType dtype = loop_dtype(outputs.scalar_type()).value();
  at::parallel_for(0, outputs.size(0), 1, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t row = first; row < last; ++row) {
      loop(row, kernels::Logits{rows + (row * outputs.stride(0) * outputs.element_size()),
                                outputs.size(1), dtype, logit_scale, softcap.value_or(0)});
    }
  });
}

}  // namespace shardwise::ops
