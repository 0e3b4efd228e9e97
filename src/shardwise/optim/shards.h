#pragma once

// An optimizer works on this rank's shards. Gradient and state are brought to the layout of their
// parameter, which the functions here get as `like`. That communicates only if they do not have it
// already.

#include <initializer_list>
#include <optional>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/device_mesh.h"
#include "shardwise/layout/layout.h"

namespace shardwise::optim {

// The tensor's layout once partial values are reduced. A plain tensor's is replicated.
Layout shard_layout(const at::Tensor& tensor);

// This rank's piece of `tensor`: an alias, if it lies as `like` does.
at::Tensor shard_of(const at::Tensor& tensor, const at::Tensor& like);

// A DTensor that aliases `shard`, also on another device than the mesh's. Autograd does not know.
at::Tensor wrap_shard(const at::Tensor& shard, const DeviceMesh& mesh, const Layout& layout,
                      const Shape& shape);

// A shard to update in place. Where that has to be a copy, `commit` carries it back.
class WritableShard {
 public:
  WritableShard(const at::Tensor& tensor, const at::Tensor& like, at::MemoryFormat format);

  const at::Tensor& values() const { return values_; }
  void commit() const;

 private:
  at::Tensor tensor_;
  at::Tensor like_;
  at::Tensor values_;
  bool is_copy_ = false;
};

// The shard of a parameter. Small updates would be lost to rounding in a float narrower than fp32,
// so such a parameter has a *master* in fp32, which is updated and then rounded into it. Elements
// that something else has changed in the parameter are first taken over.
class Weight {
 public:
  Weight(const at::Tensor& parameter, const at::Tensor& master, at::MemoryFormat format);

  const at::Tensor& values() const { return master_ ? master_->values() : parameter_.values(); }
  void commit() const;

 private:
  WritableShard parameter_;
  std::optional<WritableShard> master_;
};

// These two take any tensor subclass, and give the parameter's. State is never narrower than fp32.
at::Tensor zero_state(const at::Tensor& parameter);
// Makes `master` defined exactly if the parameter needs one.
void complete_master(at::Tensor& master, const at::Tensor& parameter);

// Raises unless `optimizer` can take a step with these.
void check_inputs(const char* optimizer, const at::Tensor& parameter, const at::Tensor& gradient,
                  std::initializer_list<at::Tensor> states, const at::Tensor& master);

}  // namespace shardwise::optim
