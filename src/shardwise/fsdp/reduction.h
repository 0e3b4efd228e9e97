#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "shardwise/fsdp/parameter.h"

namespace shardwise::fsdp {

// One rank's gradient for a full weight.
struct Contribution {
  const Parameter* parameter;
  at::ScalarType dtype;  // What the sum is taken in.
  at::Tensor gradient;   // Undefined if this rank did not use the parameter.
};

// Waits for a reduction, and gives this rank's shard of each sum: undefined if no rank contributed.
using PendingShards = std::function<std::vector<at::Tensor>()>;

enum class Route : std::uint8_t { kSharedMemory, kBuckets };

// All replicas must take the same route, since each makes its own calls among them. Collective.
Route agree_on_route(const DeviceMesh& mesh);

// Starts summing the gradients of one unit over `mesh`, divided by `divisor`. Collective.
PendingShards start_reduction(std::vector<Contribution> contributions, const DeviceMesh& mesh,
                              Route route, double divisor);

}  // namespace shardwise::fsdp
