#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/device_mesh.h"
#include "shardwise/layout/layout.h"

// Moving values between layouts, unseen by autograd.
namespace shardwise::dtensor {

// This rank's tensor under `to`, given its tensor under `from`. May return an alias of `local`, and
// never changes it. Collective along the mesh dimensions where `from` is not replicated.
at::Tensor redistribute_local(at::Tensor local, const DeviceMesh& mesh, const Layout& from,
                              const Layout& to);

// This form also moves from one mesh to another over the same ranks. Collective.
at::Tensor redistribute_local(at::Tensor local, const DeviceMesh& from_mesh, const Layout& from,
                              const DeviceMesh& to_mesh, const Layout& to);

// A DTensor that has a contiguous copy of this rank's piece of `whole`. No communication.
at::Tensor shard_whole(const at::Tensor& whole, const DeviceMesh& mesh, const Layout& layout);

// This rank's piece of `tensor`, a DTensor on `mesh` or a plain one, under `layout`.
at::Tensor piece_of(const at::Tensor& tensor, const DeviceMesh& mesh, const Layout& layout);

// Where this rank holds each of the global `indices` of a split dimension, or -1. Raises for one
// that is out of range.
at::Tensor local_positions(const at::Tensor& indices, const Split& split, const DeviceMesh& mesh);

// Every rank's `local`, along a new first dimension in the order of the mesh's ranks. Collective.
at::Tensor gather_over(const DeviceMesh& mesh, const at::Tensor& local);

// What redistributions on this thread have received from other ranks so far.
std::int64_t bytes_received();

}  // namespace shardwise::dtensor
