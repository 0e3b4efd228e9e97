#pragma once

// Chooses the placements under which an op's rule is checked.

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "shardwise/layout/placement.h"

namespace shardwise {

struct TrialOperand {
  std::int64_t ndim = 0;
  bool may_be_partial = false;
};

// Combinations of one placement for each operand, on a 1-D mesh. They are all that exist, if those
// are few. Otherwise they are each placement on one operand alone, each on all operands that can
// have it, and a sample, for which `draw(n)` gives a random number below n.
std::vector<std::vector<Placement>> placement_trials(
    std::span<const TrialOperand> operands, const std::function<std::size_t(std::size_t)>& draw);

}  // namespace shardwise
