#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include <ATen/core/Tensor.h>

#include "shardwise/comm/group.h"
#include "shardwise/comm/lifecycle.h"
#include "shardwise/shm/heap.h"
#include "shardwise/shm/signals.h"

namespace shardwise::comm {

// A storage on part of a segment, which it keeps mapped.
c10::Storage storage_in(std::shared_ptr<shm::Segment> segment, std::size_t offset,
                        std::size_t bytes);

// *Symmetric tensors*: each rank of a host has one of its own, and can reach the others'. Views of
// a symmetric tensor serve wherever it does, except in `free`. Ranks are those of the group.
//
// A bad argument to a collective method raises on every rank, and changes nothing.
class SymmetricHeap {
 public:
  // The heap closes when its group is torn down.
  explicit SymmetricHeap(Group group);

  // These four are collective.
  at::Tensor empty(at::IntArrayRef shape, at::ScalarType dtype);
  at::Tensor zeros(at::IntArrayRef shape, at::ScalarType dtype);
  void free(const at::Tensor& tensor);
  // Whatever any rank wrote before it, all see after it.
  void barrier();

  // The same elements of `rank`'s tensor, in place.
  at::Tensor peer(const at::Tensor& tensor, int rank) const;
  // Copies to `rank`'s `destination`, and from `rank`'s `source`. Both are done when they return.
  void put(const at::Tensor& destination, const at::Tensor& source, int rank) const;
  void get(const at::Tensor& destination, const at::Tensor& source, int rank) const;

  // A flag is one int32 or int64 of a symmetric tensor. See shm/signals.h.
  void signal(const at::Tensor& flag, std::int64_t value, int rank, shm::SignalOp op) const;
  std::int64_t wait(const at::Tensor& flag, std::int64_t value, shm::Comparison comparison,
                    std::optional<shm::Duration> timeout = std::nullopt) const;

  shm::Heap::Statistics statistics() const;

  // Communicates nothing. Tensors stay valid memory, which goes with the last of them.
  void close();

 private:
  struct Allocation {
    std::uint64_t number = 0;  // The number is the same on every rank.
    c10::Storage storage;
    shm::Heap::Block block;
  };

  Backend& backend() const;
  Allocation allocation_of(const at::Tensor& tensor) const;
  template <class Describe>
  void agree(const char* action, const Describe& describe);

  Group group_;

  mutable std::mutex mutex_;  // Guards the rest.
  shm::Heap heap_;
  std::map<const c10::StorageImpl*, Allocation> allocations_;
  std::optional<std::uint64_t> id_;  // How many calls the group had seen before this heap's first.
  std::uint64_t next_number_ = 0;
  bool is_closed_ = false;

  lifecycle::Registration teardown_;
};

}  // namespace shardwise::comm
