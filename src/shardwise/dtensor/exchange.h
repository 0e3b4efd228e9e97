#pragma once

#include <functional>
#include <span>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/device_mesh.h"
#include "shardwise/layout/region.h"

namespace shardwise::dtensor {

// Copies what `source`, the local tensor of the overlap's first region, has for `destination`, that
// of its second.
void copy_overlap(const at::Tensor& destination, const at::Tensor& source, const Overlap& overlap);
// Just those elements of `source`: a view, if they lie together.
at::Tensor select_overlap(const at::Tensor& source, const Overlap& overlap);

using RegionAt = std::function<Region(const Shape& coordinate)>;

// Gives each rank the region that it wants, from the ranks that differ from it only in `mesh_dims`.
// What those hold must not overlap. It takes one all-to-all along each of the dimensions.
at::Tensor exchange(const at::Tensor& local, const DeviceMesh& mesh, std::span<const int> mesh_dims,
                    const RegionAt& held_at, const RegionAt& wanted_at);

}  // namespace shardwise::dtensor
