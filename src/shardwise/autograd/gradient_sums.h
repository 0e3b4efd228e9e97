#pragma once

// A weight's gradient is mostly made only to be converted and added to a sum. A product that knows
// the sum can do both as it stores its tiles.

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

#include "shardwise/autograd/nodes.h"

namespace shardwise::autograd {

struct GradientSum {
  at::Tensor tensor;  // It is undefined if the gradient has to go the usual way.
  bool is_empty =
      false;  // An empty sum has no values yet, and must be written rather than added to.
  std::unique_lock<std::mutex> lock{};  // Several threads may run a backward to one leaf.
};

// The plain `.grad`, or a view of it, to which whatever goes along `edge` would be added unseen by
// any hook. It is undefined if there is none.
at::Tensor grad_behind(const torch::autograd::Edge& edge);

// That, the `.grad` behind a cast to bf16, or the sum of a node from `make_summing_node`. The
// caller must then add to it, and send nothing. Only a backward that fills every `.grad` may ask.
GradientSum take_sum_behind(const torch::autograd::Edge& edge);

// Whether the running backward is such a one, and makes no graph.
bool accumulates_gradients();

// The `.grad` of the leaf that `edge` leads to, even a DTensor, unless a hook is watching it.
at::Tensor unwatched_grad(const torch::autograd::Edge& edge);

// Like `make_node`, for a node that keeps a sum for each input. `backward` gets only the gradients
// that were not added there.
NodePtr make_summing_node(std::string name, torch::autograd::edge_list next, Backward backward,
                          std::function<GradientSum(std::uint32_t input)> sum_for);

}  // namespace shardwise::autograd
