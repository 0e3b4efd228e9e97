#pragma once

// A weight that stages on several ranks use. Each has a copy, and all get the same gradient.

#include <span>
#include <vector>

#include "shardwise/pipeline/messenger.h"

namespace shardwise::pipeline {

// The copies have one shape and layout. Ranks list their common ties in one order.
struct Tie {
  at::Tensor parameter;
  // These are the pipeline's ranks that have a copy, this one included. The first is the owner.
  std::vector<int> ranks;
};

class Ties {
 public:
  Ties(std::span<const Tie> ties, const DeviceMesh& pipeline_mesh, Messenger& messenger)
      : ties_(ties),
        pipeline_mesh_(pipeline_mesh),
        rank_(pipeline_mesh.group(0).rank()),
        messenger_(messenger) {}

  // Gives every copy the owner's values.
  void share_values();
  // Before a step all copies have the gradient so far, which must count once. So this drops all but
  // the owner's.
  void drop_copied_gradients();
  // After a step, this gives every copy the sum of all copies' gradients.
  void sum_gradients();

 private:
  void send(const at::Tensor& tensor, int to);
  at::Tensor receive(int from);

  std::span<const Tie> ties_;
  const DeviceMesh& pipeline_mesh_;
  int rank_;
  Messenger& messenger_;
};

}  // namespace shardwise::pipeline
