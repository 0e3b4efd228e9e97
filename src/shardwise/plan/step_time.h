#pragma once

// How long a step takes, from the traced operators, the cluster's rates and the pipeline simulator.

#include <vector>

#include "shardwise/plan/simulation.h"
#include "shardwise/plan/strategy.h"

namespace shardwise::planner {

class StepTime {
 public:
  StepTime(const Workload& workload, const Cluster& cluster, const Strategy& strategy,
           const std::vector<Stage>& stages);

  // No step is shorter than this. It needs no simulation, so a search can rule strategies out by
  // it.
  double bound() const;
  double seconds() const;

 private:
  pipeline::Family schedule_;
  int ranks_;
  double microbatches_;     // In a step, on average. Long rows make more than the schedule has.
  std::int64_t scheduled_;  // The schedule has this many.
  pipeline::Costs costs_;
  double busiest_ = 0;  // What one microbatch costs the rank that has most to do,
  double filling_ = 0;  // and how long that rank waits for the first.
  double update_ = 0;
};

}  // namespace shardwise::planner
