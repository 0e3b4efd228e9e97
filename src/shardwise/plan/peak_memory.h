#pragma once

// The most memory that a run takes at any time, from loading to the export.

#include <cstdint>
#include <string_view>
#include <vector>

#include "shardwise/plan/strategy.h"

namespace shardwise::planner {

// What holds the memory at its peak: on a CPU that of a whole host, and else that of one device.
struct Memory {
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double activations = 0;
  double other = 0;  // The process itself, unsharded weights, buffers and the allocator's slack.
  std::string_view phase{};

  double total() const { return weights + gradients + optimizer + activations + other; }
};

// The most microbatches that a pipeline has begun and not finished.
struct InFlight {
  std::vector<double> on_rank{1};  // One that is in two stages of the rank counts twice.
  double in_last_stage = 1;
};

InFlight in_flight(pipeline::Family schedule, std::int64_t ranks, std::int64_t microbatches);

Memory peak_memory(const Workload& workload, const Cluster& cluster, const Strategy& strategy,
                   const std::vector<Stage>& stages, const InFlight& in_flight);

// A budget for activations has to hold what the backward of any one part uses.
double least_activation_budget(const Workload& workload, const Cluster& cluster,
                               const Strategy& strategy);

}  // namespace shardwise::planner
