#pragma once

// On one host the shards of a tensor can lie side by side in shared memory. The whole tensor is
// then there to be read, with no all-gather and no second copy.
//
// A rank writes only its own rows, and reads the others' only inside a *window*.

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/comm/group.h"
#include "shardwise/recovery/arena.h"

namespace shardwise::dtensor {

// The place of one tensor in a pool.
class Pooled {
 public:
  // Makes room for DTensors whose rows are sharded over `group`, in one allocation, and moves them
  // in. The group's shards of each make up a tensor of its entry in `shapes`. Collective.
  static std::vector<Pooled> create(const comm::Group& group, std::span<const at::Tensor> dtensors,
                                    std::span<const Shape> shapes);

  bool fits(const at::Tensor& dtensor) const;
  // Moves this rank's shard in, unless it is there. Aliases of the values that it replaces keep
  // them. Call it only outside a window.
  void hold(const at::Tensor& dtensor);

  // The storage of all rows. Asking it for a pointer to write through raises, unless that is
  // allowed.
  const c10::Storage& whole() const { return whole_; }
  void allow_writable_pointers();
  // Gives the tensors that read `whole` a private copy, so that they may outlive the window.
  void release_readers();

 private:
  c10::Storage storage_at(std::size_t offset, std::size_t bytes) const;
  void renew_whole(std::size_t bytes);

  std::shared_ptr<shm::Segment> segment_;
  std::size_t whole_offset_ = 0;
  std::size_t own_offset_ = 0;
  Shape shape_;
  at::Tensor own_rows_;
  c10::Storage whole_;
  bool is_guarded_ = true;
};

// While this lives, new pools lie in `arena`, and nothing fits a pool that does not. Their tensors
// leave their own values behind, and have whatever the arena holds.
class PoolsInArena {
 public:
  explicit PoolsInArena(recovery::Arena& arena);
  PoolsInArena(const PoolsInArena&) = delete;
  PoolsInArena& operator=(const PoolsInArena&) = delete;
  ~PoolsInArena();
};

// Whether `message` is that of the error with which torch refuses a write to a pooled tensor. That
// error has no type or code of its own, so this provokes one and compares the two.
bool is_refused_write(std::string_view message);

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
