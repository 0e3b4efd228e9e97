#pragma once

// Operands that are not DTensors on the call's mesh.

#include "shardwise/dtensor/call.h"

namespace shardwise::dtensor {

// The mesh of the call's first DTensor.
const DeviceMesh& first_mesh(const Call& call);

// If the DTensors lie on different slices of one mesh, replaces them on the stack by aliases on the
// smallest slice that contains them all, and returns true. Each gets its gradient on its own mesh.
bool move_to_one_mesh(Call& call);

// A plain tensor counts as replicated, and gets a plain gradient. Raises where that would be wrong.
void admit_plain_operands(const Call& call);

}  // namespace shardwise::dtensor
