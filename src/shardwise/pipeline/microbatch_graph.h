#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "shardwise/autograd/nodes.h"
#include "shardwise/pipeline/packet.h"

namespace shardwise::pipeline {

// The autograd graph of one microbatch in one stage.
class MicrobatchGraph {
 public:
  // Runs `forward` on aliases of `inputs` at which backward will stop, and returns its outputs.
  Tensors forward(Tensors inputs, const std::function<Tensors(Tensors)>& forward);

  // Takes a gradient or an undefined tensor for each output, and returns the same for the inputs.
  Tensors backward(const Tensors& gradients);

  // These do `backward` in two halves, each of which runs a node of the graph at most once. The
  // first runs what leads to an input, but for the products that give the weight gradients of
  // linear layers. Those, and whatever leads to weights alone, wait for the second.
  Tensors backward_to_inputs(const Tensors& gradients);
  void backward_to_weights();

 private:
  class Deferrals;

  autograd::NodePtr entry_;
  std::shared_ptr<Tensors> input_gradients_;
  torch::autograd::edge_list outputs_;
  std::shared_ptr<Deferrals> deferrals_;
};

}  // namespace shardwise::pipeline
