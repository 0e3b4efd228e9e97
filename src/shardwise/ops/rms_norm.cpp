// Divides by the root mean square over the last dimension, and multiplies by a weight.

#include <tuple>

#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "shardwise/device/precision.h"
#include "shardwise/kernels/layers.h"
#include "shardwise/ops/define.h"
#include "shardwise/ops/row_blocks.h"

namespace shardwise::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using NormGradients = std::tuple<at::Tensor, at::Tensor>;  // The input's and the weight's.

at::Tensor inverse_rms(const at::Tensor& input, double eps) {
  return input.square().mean(-1, /*keepdim=*/true).add(eps).rsqrt();
}

at::Tensor rms_norm_shape(const at::Tensor& input, const at::Tensor& weight, double /*eps*/) {
  check_floats("rms_norm", input, {weight});
  TORCH_CHECK_VALUE(
      input.dim() > 0 && weight.dim() == 1 && weight.sym_size(0) == input.sym_size(-1),
      "rms_norm takes [..., features] and a weight of [features], got ", input.sym_sizes(), " and ",
      weight.sym_sizes());
  return result_like(input);
}

at::Tensor rms_norm_kernel(const at::Tensor& input, const at::Tensor& weight, double eps) {
  at::Tensor output = rms_norm_shape(input, weight, eps);
  if (!has_vector_loop(input)) {
    const at::Tensor x = widened(input);
    return output.copy_(x * inverse_rms(x, eps) * weight);
  }
  const at::Tensor x = input.contiguous();
  const at::Tensor w = weight.contiguous();
  for_row_blocks(x, [&](const RowBlock& rows) {
    kernels::rms_norm(rows.out(output), rows.in(x), w.const_data_ptr(), eps, rows.shape);
  });
  return output;
}

NormGradients rms_norm_backward_shape(const at::Tensor& gradient, const at::Tensor& input,
                                      const at::Tensor& weight, double eps) {
  check_alike("rms_norm_backward", input, {gradient});
  TORCH_CHECK_VALUE(gradient.sym_sizes() == input.sym_sizes(),
                    "rms_norm_backward takes a gradient of the input's shape, ", input.sym_sizes(),
                    ", got ", gradient.sym_sizes());
  return {rms_norm_shape(input, weight, eps), result_like(weight)};
}

NormGradients rms_norm_backward_by_aten(const at::Tensor& gradient, const at::Tensor& input,
                                        const at::Tensor& weight, double eps) {
  const at::Tensor x = widened(input);
  const at::Tensor factor = inverse_rms(x, eps);
  const at::Tensor normed = x * factor;
  const at::Tensor to_normed = widened(gradient) * weight;
  const at::Tensor along = (to_normed * normed).mean(-1, /*keepdim=*/true);
  return {narrowed(factor * (to_normed - (normed * along)), input),
          narrowed((gradient * normed).sum_to_size_symint(weight.sym_sizes()), weight)};
}

NormGradients rms_norm_backward_kernel(const at::Tensor& gradient, const at::Tensor& input,
                                       const at::Tensor& weight, double eps) {
  NormGradients results = rms_norm_backward_shape(gradient, input, weight, eps);
  if (!has_vector_loop(input)) return rms_norm_backward_by_aten(gradient, input, weight, eps);
  const at::Tensor dy = gradient.contiguous();
  const at::Tensor x = input.contiguous();
  const at::Tensor w = weight.contiguous();
  // Each block has its own sum for the weight's gradient, so that no two threads add to one.
  const at::Tensor sums =
      x.new_zeros({count_row_blocks(x), w.numel()}, at::toOpMathType(x.scalar_type()));
  for_row_blocks(x, [&](const RowBlock& rows) {
    void* sum = static_cast<std::byte*>(sums.mutable_data_ptr()) +
                (rows.index * sums.size(1) * sums.element_size());
    kernels::rms_norm_backward(rows.out(std::get<0>(results)), sum, rows.in(dy), rows.in(x),
                               w.const_data_ptr(), eps, rows.shape);
  });
  std::get<1>(results).copy_(sums.sum(0));
  return results;
}

// A second derivative is rare, so autograd derives it from the ATen ops.
NormGradients rms_norm_backward_autograd(const at::Tensor& gradient, const at::Tensor& input,
                                         const at::Tensor& weight, double eps) {
  static const auto kOperator =
      find_operator<decltype(rms_norm_backward_kernel)>("shardwise::rms_norm_backward");
  if (torch::autograd::compute_requires_grad(gradient, input, weight)) {
    return rms_norm_backward_by_aten(gradient, input, weight, eps);
  }
  const BelowAutograd below;
  return kOperator.call(gradient, input, weight, eps);
}

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, double eps) {
    static const auto kOperator = find_operator<decltype(rms_norm_kernel)>("shardwise::rms_norm");
    context->save_for_backward({input, weight});
    context->saved_data["eps"] = eps;
    const BelowAutograd below;
    return kOperator.call(input, weight, eps);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto [to_input, to_weight] = rms_norm_backward_autograd(
        gradients[0], saved[0], saved[1], context->saved_data["eps"].toDouble());
    return {to_input, to_weight, {}};
  }
};

at::Tensor rms_norm_autograd(const at::Tensor& input, const at::Tensor& weight, double eps) {
  return RmsNorm::apply(input, weight, eps);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwise, library) {
  define(library, "rms_norm(Tensor input, Tensor weight, float eps) -> Tensor", rms_norm_shape,
         rms_norm_kernel, &rms_norm_autograd);
  define(library,
         "rms_norm_backward(Tensor gradient, Tensor input, Tensor weight, float eps) "
         "-> (Tensor, Tensor)",
         rms_norm_backward_shape, rms_norm_backward_kernel, &rms_norm_backward_autograd);
}

}  // namespace shardwise::ops
