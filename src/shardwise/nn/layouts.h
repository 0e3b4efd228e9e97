#pragma once

// How tensor and context parallelism lay out weights and activations. Each function speaks of one
// 1-D `submesh`, and leaves a tensor as it is along the other dimensions of the mesh that it is a
// slice of. A plain tensor counts as replicated. None of this changes a value or a gradient.

#include <cstdint>
#include <optional>
#include <span>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/device_mesh.h"
#include "shardwise/layout/layout.h"

namespace shardwise::nn {

// A tensor as seen from the smallest mesh that has both its own and a submesh.
struct Joined {
  Joined(const at::Tensor& tensor, const DeviceMesh& submesh);

  at::Tensor dtensor;
  DeviceMesh mesh;
  Layout layout;
  Split::Axis axis;  // This is the submesh's dimension in `mesh`.
};

// A leaf that is split along `dim` as `Split::of_parts` does it. The values are those of the
// `source` rank, or with none, each rank's own.
at::Tensor shard_weight(const at::Tensor& weight, const DeviceMesh& submesh, std::int64_t dim,
                        std::span<const std::int64_t> parts, std::optional<std::int64_t> groups,
                        std::optional<int> source);

// Gives `tensor` this placement along the submesh. Any split of the dimension serves for a Shard,
// so that heads stay whole.
at::Tensor place(const at::Tensor& tensor, const DeviceMesh& submesh, const Placement& placement);

// Replicates the input of one or more column-parallel layers. Their partial gradients are summed on
// each rank first, and reduced once.
at::Tensor fan_out(const at::Tensor& tensor, const DeviceMesh& submesh);

// Splits `dim` in a zigzag over the submesh.
at::Tensor split_sequence(const at::Tensor& tensor, const DeviceMesh& submesh, std::int64_t dim);

// Looks `indices` up in a DTensor whose rows are split, and gives a partial sum. Neither the table
// nor its gradient is ever whole.
at::Tensor embedding(const at::Tensor& table, const at::Tensor& indices,
                     std::optional<std::int64_t> padding_index);

}  // namespace shardwise::nn
