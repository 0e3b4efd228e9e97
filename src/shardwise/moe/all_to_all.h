#pragma once

// A layer across hosts or on accelerators. Rows travel to their experts' owners and back by
// all-to-all, in *rounds* that each serve a part of every owner's experts: one round's products
// overlap with the others' transfers, in backward too.

#include <string>

#include <ATen/core/Tensor.h>

#include "shardwise/moe/routing.h"

namespace shardwise::moe {

at::Tensor all_to_all_experts(const Inputs& inputs, const Routing& routing,
                              const DeviceMesh& expert_mesh, const std::string& layer);

}  // namespace shardwise::moe
