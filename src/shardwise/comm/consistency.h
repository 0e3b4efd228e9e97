#pragma once

// Tensors that the ranks of a group should have alike. A rank lists those that it has, by name, and
// each is held against the one of the first rank that lists the same name.

#include <map>
#include <string>

#include <ATen/core/Tensor.h>

#include "shardwise/comm/group.h"

namespace shardwise::comm {

// Plain, dense tensors, on any device but the meta one.
using NamedTensors = std::map<std::string, at::Tensor>;

// For each name whose tensors differ, how they do, as in "differs between rank 0 and rank 2". The
// result is the same on all ranks. With `allow_rounding`, floats may differ by as much as two runs
// of one computation can. `device` is where the group communicates. Collective.
std::map<std::string, std::string> find_differences(const Group& group, at::Device device,
                                                    const NamedTensors& tensors,
                                                    bool allow_rounding);

// Gives each tensor the first rank's values, unless its shape or dtype differs. Collective.
void copy_from_first_rank(const Group& group, at::Device device, const NamedTensors& tensors);

}  // namespace shardwise::comm
