#pragma once

// A layer on the ranks of one host, as a graph of tasks that autograd sees as one node.

#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/pool.h"
#include "shardwise/moe/routing.h"

namespace shardwise::moe {

// The place of a layer's weights in shared memory, from where any rank can compute any expert. A
// pass is their window: it begins after a collective, and no rank ends it while its weights are
// read.
class WeightPool {
 public:
  // Moves this rank's shards in, unless they are there. False if the pool is not made for them.
  bool hold(const at::Tensor& gate_up, const at::Tensor& down);
  // Makes the pool anew for these weights. Collective.
  void renew(const comm::Group& group, const at::Tensor& gate_up, const at::Tensor& down);

  // All experts of the weights that it holds.
  at::Tensor gate_up(const at::Tensor& held) const { return whole(0, held); }
  at::Tensor down(const at::Tensor& held) const { return whole(1, held); }

 private:
  at::Tensor whole(std::size_t index, const at::Tensor& held) const;

  std::vector<dtensor::Pooled> places_;
};

// Without a `pool`, each rank computes its own experts. In backward, the ranks compare
// `layer` and `call_number`.
at::Tensor tiled_experts(const Inputs& inputs, const Routing& routing, const Sizes& sizes,
                         const DeviceMesh& expert_mesh, std::shared_ptr<WeightPool> pool,
                         std::string layer, std::uint64_t call_number);

}  // namespace shardwise::moe
