#pragma once

// On one host the shards of a tensor can lie side by side in shared memory. The whole tensor is
// then there to be read, with no all-gather and no second copy.
//
// A rank writes only its own rows, and reads the others' only inside a *window*.

#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/comm/group.h"

namespace shardwise::dtensor {

// The place of one tensor in a pool.
class Pooled {
 public:
  // Makes room for DTensors whose rows are sharded over `group`, in one allocation, and moves them
  // in. Collective.
  static std::vector<Pooled> create(const comm::Group& group, std::span<const at::Tensor> dtensors);

  bool fits(const at::Tensor& dtensor) const;
  // Moves this rank's shard in, unless it is there. Only outside a window.
  void hold(const at::Tensor& dtensor) const;

  // All rows. Asking it for a pointer to write through raises.
  const c10::Storage& whole() const { return whole_; }

 private:
  Shape shape_;
  at::Tensor own_rows_;
  c10::Storage whole_;
};

// Opening and closing are fences: every rank of `groups` has finished writing before any reads, and
// has finished reading before any writes. Destroying an open window communicates nothing.
class Window {
 public:
  Window(std::vector<comm::Group> groups, std::string purpose);
  void close() const;

 private:
  void fence(const char* side) const;

  std::vector<comm::Group> groups_;
  std::string purpose_;
};

}  // namespace shardwise::dtensor
