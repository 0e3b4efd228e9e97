#pragma once

#include <functional>

#include "shardwise/dtensor/call.h"

namespace shardwise::dtensor {

// Carries out a foreach op that returns nothing as one call of `run` for each lane, in order. If
// the op's lists differ in length, `run` gets the whole call, for the op to refuse.
void for_each_lane(Call& call, const std::function<void(Call&)>& run);

}  // namespace shardwise::dtensor
