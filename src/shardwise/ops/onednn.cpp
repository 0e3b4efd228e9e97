#include "shardwise/ops/onednn.h"

#include <algorithm>
#include <bit>
#include <utility>

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>

// torch exports this, but ships no header for it.
namespace at::native {
TORCH_API void mkldnn_matmul(const Tensor& left, const Tensor& right, const Tensor& result,
                             float beta, float alpha);
}

namespace shardwise::ops::onednn {
namespace {

// oneDNN compiles and keeps half a MiB of code for each shape, and the number of tokens may differ
// from call to call. So zeros fill it up to one of eight sizes in each octave.
at::Tensor with_round_rows(const at::Tensor& matrix) {
  const std::int64_t rows = matrix.size(0);
  const auto octave = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(rows));
  const std::int64_t step = std::max<std::int64_t>(octave / 8, 1);
  if (rows % step == 0) return matrix;
  return at::cat({matrix, matrix.new_zeros({step - (rows % step), matrix.size(1)})});
}

// A transposed left factor is that of a weight's gradient, which sums over the tokens.
std::pair<at::Tensor, at::Tensor> with_round_tokens(const at::Tensor& left,
                                                    const at::Tensor& right) {
  if (left.stride(1) == 1) return {with_round_rows(left), right};
  return {with_round_rows(left.t()).t(), with_round_rows(right)};
}

// sum ← beta·sum + left·right. torch asks the factors for pointers to write through, which pooled
// weights refuse, so it gets aliases.
void accumulate(const at::Tensor& sum, float beta, const at::Tensor& left,
                const at::Tensor& right) {
  const auto alias = [](const at::Tensor& one) {
    return at::from_blob(const_cast<void*>(one.const_data_ptr()), one.sizes(), one.strides(),
                         one.options());
  };
  at::native::mkldnn_matmul(alias(left), alias(right), sum, beta, /*alpha=*/1);
}

}  // namespace

bool suits(const at::Tensor& left, const at::Tensor& right) {
  constexpr std::int64_t kLeastMultiplications = 1U << 22U;
  constexpr std::int64_t kLeastSide = 4;
  const auto is_fit = [](const at::Tensor& matrix) {
    return matrix.is_cpu() && matrix.layout() == at::kStrided &&
           matrix.scalar_type() == at::kFloat &&
           std::min(matrix.size(0), matrix.size(1)) >= kLeastSide;
  };
  return is_fit(left) && is_fit(right) && left.numel() * right.size(1) >= kLeastMultiplications;
}

at::Tensor multiply(const at::Tensor& left, const at::Tensor& right) {
  const auto [round_left, round_right] = with_round_tokens(left, right);
  const at::Tensor result = left.new_empty({round_left.size(0), right.size(1)});
  accumulate(result, /*beta=*/0, round_left, round_right);
  return result.resize_({left.size(0), right.size(1)});
}

// torch's call to oneDNN scales nothing, and is fast only into a dense result.
void multiply_into(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                   double beta, double alpha) {
  const auto [round_left, round_right] = with_round_tokens(left, right);
  const bool is_scaled = alpha != 1 || (beta != 0 && beta != 1);
  if (!is_scaled && sum.is_contiguous() && round_left.size(0) == sum.size(0)) {
    accumulate(sum, static_cast<float>(beta), round_left, round_right);
    return;
  }
  const at::Tensor product = sum.new_empty({round_left.size(0), sum.size(1)});
  accumulate(product, /*beta=*/0, round_left, round_right);
  product.resize_(sum.sizes());
  if (alpha != 1) product.mul_(alpha);
  if (beta != 0) product.add_(sum, beta);
  sum.copy_(product);
}

}  // namespace shardwise::ops::onednn
