#pragma once

// SwiGLU experts that are spread over the ranks of a 1-D mesh. For each token,
//
//   y = sum over its choices of scale * down[e] (silu(gate[e] x) * up[e] x)
//
// Each rank passes its own tokens, however many, and a weight's gradient is the sum over all ranks'
// tokens. Tokens that are a DTensor are shared out among the ranks of its mesh, and count once.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/moe/routing.h"

namespace shardwise::moe {

class WeightPool;

class Experts {
 public:
  // Communicates nothing. The ranks compare `name`, and errors quote it.
  Experts(Sizes sizes, DeviceMesh expert_mesh, std::string name = "FusedExperts");
  // Another layer with the same settings.
  Experts(const Experts& other);
  Experts& operator=(const Experts&) = delete;

  // This is differentiable once, and collective in both directions. It computes in the tokens'
  // dtype, or in autocast's, and returns the tokens'.
  at::Tensor forward(const Inputs& inputs);

  // These settings serve data parallelism around the layer.
  struct Settings {
    // Ranks with copies of this one's experts, over which the weight gradients are summed too.
    std::vector<comm::Group> replicas{};
    // That sum is divided by this, or with none, by the number of batches on the mesh.
    std::optional<double> gradient_divisor = 1;
    // Turn this off if something else decides where the weights lie. Ranks then cannot help each
    // other.
    bool may_pool = true;
  };
  Settings settings;

 private:
  at::Tensor forward_shared_out(Inputs inputs);
  at::Tensor forward_local(Inputs inputs, const std::vector<comm::Group>& replicas,
                           int ranks_per_batch);

  Sizes sizes_;
  DeviceMesh expert_mesh_;
  std::string name_;
  std::shared_ptr<WeightPool> pool_;
  // This is the number of the layer's first call among the group's. It tells layers of one name
  // apart.
  std::optional<std::uint64_t> first_call_;
};

}  // namespace shardwise::moe
