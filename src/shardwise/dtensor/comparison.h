#pragma once

// Compares tensors between ranks that should hold the same part of them.

#include <map>
#include <span>
#include <string>

#include <ATen/core/Tensor.h>

#include "shardwise/comm/consistency.h"
#include "shardwise/dtensor/device_mesh.h"

namespace shardwise::dtensor {

// This is false if each rank of the 1-D `submesh` has another shard of `tensor`. They all give the
// same answer.
bool may_have_replicas(const at::Tensor& tensor, const DeviceMesh& submesh);

// This rank's shards of plain tensors and DTensors, each under its name and a suffix that says
// which part it is. The suffix also differs between the ranks of the meshes in `apart`.
comm::NamedTensors labelled_shards(const comm::NamedTensors& tensors,
                                   std::span<const DeviceMesh> apart = {});

// By name, how the tensors differ between ranks of the 1-D `submesh` that have the same part of
// them. It is collective, and gives the same on all those ranks.
std::map<std::string, std::string> find_differences(const DeviceMesh& submesh,
                                                    const comm::NamedTensors& tensors,
                                                    bool allow_rounding,
                                                    std::span<const DeviceMesh> apart = {});

}  // namespace shardwise::dtensor
