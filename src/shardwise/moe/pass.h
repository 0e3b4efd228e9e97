#pragma once

// One pass through a layer on the ranks of a host: what each task of its graph does.
//
// Ranks publish their tokens in the workspace. Whoever has a tile fetches its tokens from there,
// reads the expert's weights in place, and writes the results to the workspace, where the tokens'
// sources sum them.

#include <string>

#include <ATen/core/Tensor.h>

#include "shardwise/comm/group.h"
#include "shardwise/moe/routing.h"
#include "shardwise/plan/task_graph.h"

namespace shardwise::moe {

// What the forward and backward pass of one call have in common.
struct Call {
  std::string layer;
  comm::Group group;
  Sizes sizes;
  at::ScalarType dtype;
  tiling::Demand demand;
  tiling::Tiling tiling;
  at::Tensor rows;  // [T, K]: the row of each of this rank's choices.
};

// Plain tensors. The weights have all experts from `first_expert` on that this rank has tiles of.
struct Operands {
  at::Tensor tokens;
  at::Tensor scales;
  at::Tensor gate_up;
  at::Tensor down;
  std::int64_t first_expert = 0;
};

// `run_forward` and `run_backward` are collective, and the ranks must have met since their last
// pass.

// Fills `projections`, if it is defined, with the gate and up values of this rank's tiles.
at::Tensor run_forward(const Call& call, const Operands& operands, const at::Tensor& projections);

// The gradients of the operands, with those of this rank's own experts for the weights. They have
// at least 32 bits, but for the tokens'. Those that are not wanted are undefined.
Operands run_backward(const Call& call, const Operands& operands, const at::Tensor& projections,
                      const at::Tensor& gradient, tasks::Wanted wanted);

}  // namespace shardwise::moe
