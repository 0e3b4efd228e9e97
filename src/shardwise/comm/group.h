#pragma once

#include <cstddef>
#include <memory>

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "shardwise/comm/backend.h"
#include "shardwise/layout/placement.h"

namespace shardwise::comm {

// A collective that may still be running. `wait` orders the caller's stream after it.
class Pending {
 public:
  Pending() = default;
  explicit Pending(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}

  void wait() const {
    if (work_) work_->wait();
  }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
};

// The library's handle on a c10d process group of any backend. None of its calls is differentiable.
class Group {
 public:
  explicit Group(c10::intrusive_ptr<c10d::ProcessGroup> group);

  int rank() const { return rank_; }
  int size() const { return size_; }
  const c10::intrusive_ptr<c10d::ProcessGroup>& process_group() const { return group_; }

  // The shardwise backend, if it is what serves this group on `device`.
  Backend* shared_memory(at::Device device) const { return device.is_cpu() ? backend_ : nullptr; }

  void broadcast(const at::Tensor& tensor, int root) const;
  void all_reduce(const at::Tensor& tensor, Reduction reduction) const;
  // One more leading dimension, with an entry for each rank.
  at::Tensor all_gather(const at::Tensor& part) const;

  // On flat tensors, with `whole` as long as all ranks' `part` together. The reduction is a sum.
  [[nodiscard]] Pending start_all_gather(at::Tensor whole, at::Tensor part) const;
  [[nodiscard]] Pending start_reduce_scatter(at::Tensor part, at::Tensor whole) const;

  bool operator==(const Group& other) const { return group_ == other.group_; }

 private:
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  Backend* backend_ = nullptr;
  int rank_;
  int size_;
};

}  // namespace shardwise::comm
