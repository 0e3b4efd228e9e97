#pragma once

// The weight gradients of linear layers, which a pipeline takes out of autograd's hands.

#include <cstddef>
#include <optional>

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

namespace shardwise::pipeline {

// The node of `input @ weight`, be it ATen's or that of ops::product.
struct Product {
  static std::optional<Product> of(torch::autograd::Node& node, std::size_t weight_edge);

  // The node then has it no more, so its edge to the weight must be cut.
  at::Tensor take_input() const { return std::exchange(*input, {}).unpack(); }

  // What to send along `edge`. Undefined if it could be added to `.grad` within the product.
  at::Tensor weight_gradient(const torch::autograd::Edge& edge, const at::Tensor& taken_input,
                             const at::Tensor& output_gradient) const;

  torch::autograd::SavedVariable* input;
  bool is_weight_transposed;  // Its gradient should lie in memory as it does.
};

// From the second microbatch on, a weight's gradient is made only to be added to `.grad`. If `node`
// is a product or an embedding, this has it add there itself, unless a hook would miss the
// gradient.
void accumulate_in_place(torch::autograd::Node& node);

}  // namespace shardwise::pipeline
