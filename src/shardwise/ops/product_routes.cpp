#include "shardwise/ops/product_routes.h"

#include <algorithm>
#include <array>

#include <ATen/Context.h>

#include "shardwise/cpu/tile_product.h"
#include "shardwise/device/memory.h"
#include "shardwise/kernels/vectorized.h"

namespace shardwise::ops {
namespace {

bool is_tiled_faster(const at::Tensor& left, const at::Tensor& right) {
  const bool is_narrow = left.scalar_type() != at::kFloat;
  // ATen would emulate these, which is many times as slow as widening them tile by tile.
  if (is_narrow && !kernels::multiplies_bf16()) return true;
  // With few rows, as in generation, packing the right factor would take most of the time.
  constexpr std::int64_t kLeastMultiplications = 1U << 19U;
  const bool is_large =
      left.size(-2) >= 8 && left.size(-2) * left.size(-1) * right.size(-1) >= kLeastMultiplications;
  if (is_narrow) {
    return is_large && left.scalar_type() == at::kBFloat16 &&
           cpu::multiplies(kernels::DType::kBFloat16);
  }
  // ATen's library for fp32, MKL, uses no more than AVX2 on AMD's CPUs. Where that is all there is,
  // it is the faster by a tenth, unless the result is thin.
  constexpr std::int64_t kThin = 128;
  const bool beats_mkl = kernels::has_avx512() || std::min(left.size(-2), right.size(-1)) < kThin;
  return is_large && kernels::is_amd() && beats_mkl && at::hasMKLDNN() &&
         at::globalContext().userEnabledMkldnn();
}

kernels::Destination destination_in(const at::Tensor& matrix) {
  return {matrix.mutable_data_ptr(), loop_dtype(matrix.scalar_type()).value(), matrix.stride(0)};
}

void multiply_tiles_into(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                         double beta, double alpha) {
  const at::Tensor rows = sum.stride(1) == 1 ? sum : sum.contiguous();
  kernels::Destination destination = destination_in(rows);
  destination.alpha = static_cast<float>(alpha);
  destination.beta = static_cast<float>(beta);
  const Factor a(left);
  const Factor b(right);
  cpu::gemm(destination, std::array{cpu::Term{a.view, b.view}});
  if (!rows.is_same(sum)) sum.copy_(rows);
}

// As in BLAS, a `beta` of zero discards even a NaN.
void scale_and_add(const at::Tensor& sum, const at::Tensor& term, double beta, double alpha) {
  if (beta == 0) {
    sum.copy_(term);
    if (alpha != 1) sum.mul_(alpha);
  } else {
    if (beta != 1) sum.mul_(beta);
    sum.add_(term, alpha);
  }
}

}  // namespace

Route route_named(std::string_view name) {
  if (name == "auto") return Route::kAuto;
  if (name == "aten") return Route::kAten;
  TORCH_CHECK_VALUE(name == "tiled", "route must be 'auto', 'aten' or 'tiled', got '", name, "'");
  return Route::kTiled;
}

bool can_be_tiled(const at::Tensor& matrix) {
  const at::ScalarType dtype = matrix.scalar_type();
  return matrix.is_cpu() && matrix.layout() == at::kStrided && matrix.numel() > 0 &&
         (dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf);
}

bool is_tiled(Route route, const at::Tensor& left, const at::Tensor& right) {
  return route != Route::kAten && can_be_tiled(left) && can_be_tiled(right) &&
         (route == Route::kTiled || is_tiled_faster(left, right));
}

Factor::Factor(const at::Tensor& matrix)
    : tensor(matrix.stride(0) == 1 || matrix.stride(1) == 1
                 ? matrix
                 : matrix.clone(at::MemoryFormat::Contiguous)),
      view{tensor.const_data_ptr(), loop_dtype(tensor.scalar_type()).value(),
           tensor.size(0),          tensor.size(1),
           tensor.stride(0),        tensor.stride(1)} {}

at::Tensor sum_of_products(std::span<const cpu::Term> terms, const at::Tensor& bias,
                           const at::Tensor& like) {
  at::Tensor result = like.new_empty({terms.front().left.rows, terms.front().right.columns});
  const at::Tensor addend = bias.defined() ? bias.to(at::kFloat).contiguous() : bias;
  kernels::Destination destination = destination_in(result);
  if (addend.defined()) destination.bias = addend.const_data_ptr<float>();
  cpu::gemm(destination, terms);
  return result;
}

at::Tensor multiply(Route route, const at::Tensor& left, const at::Tensor& right,
                    const at::Tensor& bias) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!is_tiled(route, left, right))
    return bias.defined() ? bias.addmm(left, right) : left.mm(right);
  const Factor a(left);
  const Factor b(right);
  return sum_of_products(std::array{cpu::Term{a.view, b.view}}, bias, left);
}

void multiply_into(Route route, const at::Tensor& sum, const at::Tensor& left,
                   const at::Tensor& right, double beta, double alpha) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (sum.numel() == 0) return;
  const bool is_stack = sum.dim() == 3;
  if (sum.stride(-1) != 1 && sum.stride(-2) == 1) {
    // Tiles are stored by rows. ATen's loop for a transposed result in bf16 is 500 times slower.
    multiply_into(route, sum.mT(), right.mT(), left.mT(), beta, alpha);
  } else if (is_tiled(route, left, right)) {
    if (!is_stack) multiply_tiles_into(sum, left, right, beta, alpha);
    for (std::int64_t i = 0; is_stack && i < sum.size(0); ++i) {
      multiply_tiles_into(sum[i], left[i], right[i], beta, alpha);
    }
  } else if (sum.dtype() != left.dtype()) {
    scale_and_add(sum, left.matmul(right), beta, alpha);
  } else if (is_stack) {
    sum.baddbmm_(left, right, beta, alpha);
  } else {
    sum.addmm_(left, right, beta, alpha);
  }
}

}  // namespace shardwise::ops
