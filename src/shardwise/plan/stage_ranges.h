#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shardwise/layout/split.h"

namespace shardwise::pipeline {

// The layers of each stage, given the cost of each layer and the rank of each stage. `boundaries`
// are the first layers of all stages but the first, and by default `partition` chooses them. Throws
// std::invalid_argument if a stage would be empty.
std::vector<Interval> stage_ranges(std::span<const double> costs, std::span<const int> placement,
                                   std::optional<std::vector<std::int64_t>> boundaries = {});

}  // namespace shardwise::pipeline
