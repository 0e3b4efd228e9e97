// F.linear, whose forward and backward are calls of `product`.

#include <ATen/ops/_unsafe_view.h>
#include <c10/core/SymIntArrayRef.h>

#include "shardwise/device/precision.h"
#include "shardwise/ops/define.h"
#include "shardwise/ops/product.h"

namespace shardwise::ops {
namespace {

at::Tensor cast_for_autocast(const at::Tensor& tensor) {
  const at::ScalarType dtype = dtype_under_autocast(tensor);
  return dtype == tensor.scalar_type()
             ? tensor
             : at::autocast::cached_cast(dtype, tensor, tensor.device().type());
}

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias) {
  TORCH_CHECK_VALUE(
      input.dim() > 0 && weight.dim() == 2 && input.sym_size(-1) == weight.sym_size(1),
      "linear takes [..., inputs] and a weight of [outputs, inputs], got ", input.sym_sizes(),
      " and ", weight.sym_sizes());
  const at::Tensor x = cast_for_autocast(input);
  const auto apply_to = [&](const at::Tensor& rows) {
    const bool has_bias = bias && bias->defined();
    return product(rows, cast_for_autocast(weight).t(),
                   has_bias ? std::optional(cast_for_autocast(*bias)) : std::nullopt);
  };
  if (x.dim() == 2) return apply_to(x);

  c10::SymDimVector shape(x.sym_sizes().slice(0, x.dim() - 1));
  c10::SymInt rows = 1;
  for (const c10::SymInt& size : shape) rows *= size;
  shape.push_back(weight.sym_size(0));
  // Autograd need not know that this is a view, since nothing else holds the product.
  return at::_unsafe_view_symint(apply_to(x.reshape_symint({rows, x.sym_size(-1)})), shape);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwise, library) {
  define_composite(library, "linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
                   linear);
}

}  // namespace shardwise::ops
