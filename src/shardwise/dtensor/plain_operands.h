#pragma once

#include "shardwise/dtensor/call.h"

namespace shardwise::dtensor {

// A plain tensor among DTensors counts as replicated. This refuses the calls in which that would be
// wrong, and sees to it that a plain operand gets a plain gradient.
void admit_plain_operands(const Call& call);

}  // namespace shardwise::dtensor
