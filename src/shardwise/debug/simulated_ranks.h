#pragma once

// Ranks that are threads of one process, on which an op's rule can be checked.

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "shardwise/dtensor/device_mesh.h"
#include "shardwise/layout/placement.h"

namespace shardwise::debug {

// A 1-D CPU mesh of the `size` threads that call this with one `store`. Each must shut its group
// down when it is done.
DeviceMesh join_threads(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size);

// As `distribute_tensor` with no source, but the ranks' values of a partial tensor differ, so that
// a wrong rule shows. They still combine exactly. `mesh` is 1-D, with two ranks or more.
at::Tensor distribute_unevenly(const at::Tensor& tensor, const DeviceMesh& mesh,
                               const Placement& placement);

}  // namespace shardwise::debug
