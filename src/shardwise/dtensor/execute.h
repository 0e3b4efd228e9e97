#pragma once

#include "shardwise/dtensor/call.h"
#include "shardwise/dtensor/plan.h"

namespace shardwise::dtensor {

// Brings the operands into the planned layouts, runs the op on the local tensors, and wraps the
// results. What the op writes goes back into the operand's own layout, which its aliases share.
void execute(Call& call, const Plan& plan);

// Whether the op would get a copy of some operand in place of its shard.
bool works_on_copies(const Call& call, const Plan& plan);

}  // namespace shardwise::dtensor
