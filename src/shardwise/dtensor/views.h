#pragma once

// Ops that return aliases of their first argument.

#include <vector>

#include "shardwise/dtensor/call.h"

namespace shardwise::dtensor {

// Whether the op returns aliases of its first argument without writing to it.
bool is_view(const c10::FunctionSchema& schema);

// Whether `base` lies in memory so that the call can make its view of it. A new contiguous tensor
// always does.
using ViewTest = bool (*)(const Call& call, const at::Tensor& base);

// Returns null for an op that can make its view of any tensor.
ViewTest view_test_of(const c10::OperatorHandle& op);

// Runs a view op on a meta tensor of the global geometry, which also checks its arguments. Where
// that geometry allows no such view, the result is that for a contiguous tensor: a DTensor's
// strides need not be those that a plain tensor would have, so they must not make a view fail.
std::vector<Geometry> view_geometries(const Call& call);

}  // namespace shardwise::dtensor
