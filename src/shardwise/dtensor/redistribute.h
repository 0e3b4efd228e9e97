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

// The same from one mesh to another over the same ranks. Collective.
at::Tensor redistribute_local(at::Tensor local, const DeviceMesh& from_mesh, const Layout& from,
                              const DeviceMesh& to_mesh, const Layout& to);

// A DTensor that has a contiguous copy of this rank's piece of `whole`. No communication.
at::Tensor shard_whole(const at::Tensor& whole, const DeviceMesh& mesh, const Layout& layout);

// Every rank's `local`, along a new first dimension in the order of the mesh's ranks. Collective.
at::Tensor gather_over(const DeviceMesh& mesh, const at::Tensor& local);

// What redistributions on this thread have received from other ranks so far.
std::int64_t bytes_received();

}  // namespace shardwise::dtensor
