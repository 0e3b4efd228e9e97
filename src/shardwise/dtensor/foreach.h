#pragma once

#include <functional>

#include "shardwise/dtensor/call.h"

namespace shardwise::dtensor {

// Carries out a foreach op that returns nothing as one call of `run` for each index of its lists,
// in order. If the lists differ in length, `run` gets the whole call, for the op to refuse.
void for_each_index(Call& call, const std::function<void(Call&)>& run);

}  // namespace shardwise::dtensor
