#pragma once

// A DTensor is an at::Tensor that is spread over a mesh. Every ATen op takes it, and gives the
// result that one device would. The functions here are differentiable unless they say otherwise.

#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/device_mesh.h"
#include "shardwise/layout/layout.h"

namespace shardwise {

using Placements = std::vector<Placement>;

bool is_dtensor(const at::Tensor& tensor);
const DeviceMesh& device_mesh_of(const at::Tensor& dtensor);
Placements placements_of(const at::Tensor& dtensor);

// A leaf with the values that `tensor` has at coordinate `source` of each mesh dimension. With no
// source nothing is communicated, and each rank takes its piece of its own `tensor`.
at::Tensor distribute_tensor(const at::Tensor& tensor, const DeviceMesh& mesh,
                             const Placements& placements, std::optional<int> source = 0);

// A DTensor that aliases `local`, or a copy if that is expanded. Without a global `shape`, the
// ranks exchange their sizes.
//
// Its dimensions lie in the order of `strides`, which all ranks must pass alike. Without those they
// lie as in the largest shard, if the ranks exchange their sizes and `mesh` is no slice of a larger
// one. Otherwise it is contiguous.
at::Tensor from_local(const at::Tensor& local, const DeviceMesh& mesh, const Placements& placements,
                      const std::optional<Shape>& shape = std::nullopt,
                      const std::optional<Shape>& strides = std::nullopt);

// This form takes any layout, and checks nothing.
at::Tensor from_local(const at::Tensor& local, const DeviceMesh& mesh, const Layout& layout,
                      const Shape& shape);

// An alias of this rank's shard, or a copy for a view that cannot alias the shards of its base. A
// plain tensor is returned as it is. `gradient_placements` says how the ranks' gradients for the
// result make up one tensor: by default, as the shards do.
at::Tensor to_local(const at::Tensor& tensor,
                    const std::optional<Placements>& gradient_placements = std::nullopt);

at::Tensor redistribute(const at::Tensor& dtensor, const Placements& placements);
// `mesh` has the same ranks as the tensor's, or the two are slices of one mesh.
at::Tensor redistribute(const at::Tensor& dtensor, const DeviceMesh& mesh,
                        const Placements& placements);
at::Tensor redistribute(const at::Tensor& dtensor, const DeviceMesh& mesh, const Layout& layout);

// An uninitialised leaf, of which a rank allocates only its shard. Any in-place op fills it.
at::Tensor empty(const Shape& shape, at::ScalarType dtype, const DeviceMesh& mesh,
                 const Placements& placements);

// A copy of the whole value, as a plain tensor.
at::Tensor full_tensor(const at::Tensor& dtensor,
                       const std::optional<Placements>& gradient_placements = std::nullopt);

}  // namespace shardwise
