// The activation of a gated MLP, silu(gate) * up.

#include <tuple>

#include <ATen/ops/silu.h>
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
using SwigluGradients = std::tuple<at::Tensor, at::Tensor>;  // The gate's and up's.

at::Tensor swiglu_shape(const at::Tensor& gate, const at::Tensor& up) {
  check_floats("swiglu", gate, {up});
  TORCH_CHECK_VALUE(gate.sym_sizes() == up.sym_sizes(), "swiglu takes tensors of one shape, got ",
                    gate.sym_sizes(), " and ", up.sym_sizes());
  return result_like(gate);
}

at::Tensor swiglu_kernel(const at::Tensor& gate, const at::Tensor& up) {
  at::Tensor output = swiglu_shape(gate, up);
  if (!has_vector_loop(gate)) return output.copy_(at::silu(widened(gate)) * up);
  const at::Tensor gates = gate.contiguous();
  const at::Tensor ups = up.contiguous();
  for_row_blocks(gates, [&](const RowBlock& rows) {
    kernels::swiglu(rows.out(output), rows.in(gates), rows.in(ups), rows.shape);
  });
  return output;
}

SwigluGradients swiglu_backward_shape(const at::Tensor& gradient, const at::Tensor& gate,
                                      const at::Tensor& up) {
  return {swiglu_shape(gate, gradient), swiglu_shape(gate, up)};
}

SwigluGradients swiglu_backward_by_aten(const at::Tensor& gradient, const at::Tensor& gate,
                                        const at::Tensor& up) {
  const at::Tensor x = widened(gate);
  const at::Tensor sigmoid = x.sigmoid();
  const at::Tensor silu = x * sigmoid;
  return {narrowed((sigmoid + (silu * (1 - sigmoid))) * up * gradient, gate),
          narrowed(silu * gradient, up)};
}

SwigluGradients swiglu_backward_kernel(const at::Tensor& gradient, const at::Tensor& gate,
                                       const at::Tensor& up) {
  SwigluGradients results = swiglu_backward_shape(gradient, gate, up);
  if (!has_vector_loop(gate)) return swiglu_backward_by_aten(gradient, gate, up);
  const at::Tensor gradients = gradient.contiguous();
  const at::Tensor gates = gate.contiguous();
  const at::Tensor ups = up.contiguous();
  for_row_blocks(gates, [&](const RowBlock& rows) {
    kernels::swiglu_backward(rows.out(std::get<0>(results)), rows.out(std::get<1>(results)),
                             rows.in(gradients), rows.in(gates), rows.in(ups), rows.shape);
  });
  return results;
}

// A second derivative is rare, so autograd derives it from the ATen ops.
SwigluGradients swiglu_backward_autograd(const at::Tensor& gradient, const at::Tensor& gate,
                                         const at::Tensor& up) {
  static const auto kOperator =
      find_operator<decltype(swiglu_backward_kernel)>("shardwise::swiglu_backward");
  if (torch::autograd::compute_requires_grad(gradient, gate, up)) {
    return swiglu_backward_by_aten(gradient, gate, up);
  }
  const BelowAutograd below;
  return kOperator.call(gradient, gate, up);
}

struct Swiglu : torch::autograd::Function<Swiglu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& up) {
    static const auto kOperator = find_operator<decltype(swiglu_kernel)>("shardwise::swiglu");
    context->save_for_backward({gate, up});
    const BelowAutograd below;
    return kOperator.call(gate, up);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto [to_gate, to_up] = swiglu_backward_autograd(gradients[0], saved[0], saved[1]);
    return {to_gate, to_up};
  }
};

at::Tensor swiglu_autograd(const at::Tensor& gate, const at::Tensor& up) {
  return Swiglu::apply(gate, up);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwise, library) {
  define(library, "swiglu(Tensor gate, Tensor up) -> Tensor", swiglu_shape, swiglu_kernel,
         &swiglu_autograd);
  define(library, "swiglu_backward(Tensor gradient, Tensor gate, Tensor up) -> (Tensor, Tensor)",
         swiglu_backward_shape, swiglu_backward_kernel, &swiglu_backward_autograd);
}

}  // namespace shardwise::ops
