#include "shardwise/ops/product_routes.h"

#include <ATen/Context.h>

#include "shardwise/device/precision.h"
#include "shardwise/kernels/vectorized.h"
#include "shardwise/ops/onednn.h"

namespace shardwise::ops {
namespace {

Route fastest_route() {
  if (!kernels::multiplies_bf16()) return Route::kWidened;
  const bool has_onednn = at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
  return has_onednn && kernels::is_amd() ? Route::kOneDnn : Route::kAten;
}

bool widens(Route route, const at::Tensor& factor) {
  return multiplied_dtype(factor.scalar_type(), factor.device(), route) != factor.scalar_type();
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
  if (name == "auto") return fastest_route();
  if (name == "aten") return Route::kAten;
  if (name == "widened") return Route::kWidened;
  TORCH_CHECK_VALUE(name == "onednn", "route must be 'auto', 'aten', 'widened' or 'onednn', got '",
                    name, "'");
  return Route::kOneDnn;
}

at::ScalarType multiplied_dtype(at::ScalarType dtype, at::Device device, Route route) {
  const bool is_narrow = dtype == at::kBFloat16 || dtype == at::kHalf;
  return route == Route::kWidened && device.is_cpu() && is_narrow ? at::kFloat : dtype;
}

at::Tensor multiply(Route route, const at::Tensor& left, const at::Tensor& right,
                    const at::Tensor& bias) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (widens(route, left)) {
    return multiply(route, widened(left), widened(right), bias.defined() ? widened(bias) : bias)
        .to(left.scalar_type());
  }
  if (route == Route::kOneDnn && onednn::suits(left, right)) {
    const at::Tensor result = onednn::multiply(left, right);
    return bias.defined() ? result.add_(bias) : result;
  }
  return bias.defined() ? bias.addmm(left, right) : left.mm(right);
}

void multiply_into(Route route, const at::Tensor& sum, const at::Tensor& left,
                   const at::Tensor& right, double beta, double alpha) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (sum.numel() == 0) return;
  const bool is_stack = sum.dim() == 3;
  if (sum.stride(-1) != 1 && sum.stride(-2) == 1) {
    // ATen gives bf16 to oneDNN, whose loop for a transposed result is 500 times slower.
    multiply_into(route, sum.mT(), right.mT(), left.mT(), beta, alpha);
  } else if (widens(route, left)) {
    const at::Tensor wide_sum = widened(sum);
    multiply_into(route, wide_sum, widened(left), widened(right), beta, alpha);
    if (!wide_sum.is_same(sum)) sum.copy_(wide_sum);
  } else if (sum.dtype() != left.dtype()) {
    scale_and_add(sum, left.matmul(right), beta, alpha);
  } else if (is_stack && route == Route::kOneDnn && onednn::suits(left[0], right[0])) {
    for (std::int64_t i = 0; i < sum.size(0); ++i) {
      onednn::multiply_into(sum[i], left[i], right[i], beta, alpha);
    }
  } else if (is_stack) {
    sum.baddbmm_(left, right, beta, alpha);
  } else if (route == Route::kOneDnn && onednn::suits(left, right)) {
    onednn::multiply_into(sum, left, right, beta, alpha);
  } else {
    sum.addmm_(left, right, beta, alpha);
  }
}

}  // namespace shardwise::ops
