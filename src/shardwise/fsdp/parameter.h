#pragma once

// A *parameter* is a DTensor whose rows are sharded over the mesh's last dimension; it is what the
// optimizer sees. A *full weight* is the plain tensor of all its rows, which forward and backward
// see. A *slot* is a place in the model that holds one or the other.
//
// A weight may already be a DTensor on an *inner* mesh, as tensor parallelism leaves it. Then the
// rows are those of its shard, and a slot holds the full weight wrapped as that DTensor again.

#include <functional>
#include <memory>
#include <optional>

#include <ATen/core/Tensor.h>

#include "shardwise/comm/consistency.h"
#include "shardwise/dtensor/device_mesh.h"
#include "shardwise/dtensor/pool.h"
#include "shardwise/layout/layout.h"

namespace shardwise::fsdp {

// Units that tie a weight share one Parameter.
class Parameter {
 public:
  // Takes this rank's rows of `weight`, which all ranks should have alike. No communication. With
  // `offload_to_cpu` the shard and its gradient stay on the CPU, whatever the mesh's device.
  Parameter(const at::Tensor& weight, DeviceMesh mesh, bool offload_to_cpu = false);

  // A parameter like this one for `copy`, which is a copy of its tensor.
  std::shared_ptr<Parameter> for_copy(const at::Tensor& copy) const;

  const at::Tensor& tensor() const { return tensor_; }
  const at::Tensor& local() const;
  const DeviceMesh& mesh() const { return mesh_; }
  bool is_offloaded() const { return offload_to_cpu_ && !mesh_.device().is_cpu(); }
  // This is false for a scalar, which has no rows and is replicated.
  bool is_sharded() const { return tensor_.dim() > 0; }

  // Makes `weight` the parameter, after the user has put it in a slot or changed it in place. A
  // plain tensor is sharded first.
  void adopt(const at::Tensor& weight);

  Shape full_shape() const;
  // Wraps `full_weight` as a DTensor on the inner mesh, if there is one. It is differentiable, and
  // a gradient on any mesh comes back in the shape of `full_weight`.
  at::Tensor on_inner_mesh(const at::Tensor& full_weight) const;
  // A private copy of the full weight. Collective.
  at::Tensor gather() const;

  // A DTensor of this parameter's shape and layout.
  at::Tensor with_local(at::Tensor local) const;

  // Whether mixed precision leaves it alone, so that it is computed with in its shard's dtype.
  bool keeps_dtype = false;
  // If so, a write to the pooled weight is found by its version, when the forward has ended.
  bool allows_writable_pointers = false;
  std::optional<dtensor::Pooled> pooled;
  int install_count = 0;  // This counts the units that have its full weight in their slots.

 private:
  Layout layout_for(const at::Tensor& weight) const;

  struct Inner {
    DeviceMesh mesh;
    Layout layout;
  };

  DeviceMesh mesh_;
  std::optional<Inner> inner_;
  DeviceMesh
      joint_mesh_;  // The parameter lies on this mesh, which joins `mesh_` and the inner one.
  bool offload_to_cpu_;
  at::Tensor tensor_;
};

struct Slot {
  std::shared_ptr<Parameter> parameter;
  std::function<at::Tensor()> get;
  std::function<void(const at::Tensor&)> set;
};

// Gives each tensor the values of the first rank of `mesh` that has one of its name, in place. Then
// the shards are parts of one model, even if the ranks were seeded differently. Collective.
void take_first_ranks_values(const DeviceMesh& mesh, const comm::NamedTensors& tensors);

// Labels collectives, and puts them down to the module of `unit`.
comm::ScopedLabel label_for(std::string label, const std::string& unit);

// The group that shards, and on a 2-D mesh the one that replicates.
const comm::Group& shard_group(const DeviceMesh& mesh);
const comm::Group* replica_group(const DeviceMesh& mesh);

// The elements in the longest shard, which the others are padded to on their way.
std::int64_t padded_numel(const Parameter& parameter);

}  // namespace shardwise::fsdp
