#pragma once

#include <exception>
#include <memory>
#include <vector>

#include <ATen/core/ivalue.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "shardwise/comm/trace.h"
#include "shardwise/transport/communicator.h"

namespace shardwise::comm {

// The handle for one call of the shardwise backend, which it also shows to tracers and profilers.
class Work : public c10d::Work {
 public:
  Work(const std::shared_ptr<transport::Communicator>& communicator, shm::CallKind kind,
       at::TensorList inputs, at::TensorList outputs);

  // Notes that the call has left the queue.
  void start();
  // Tells the tracers that the call has succeeded.
  void report();
  void complete(const std::exception_ptr& error);

  // When `timeout` runs out this raises, and the call goes on.
  bool wait(std::chrono::milliseconds timeout) override;
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 protected:
  // Returns null once the backend is gone, and with it the call.
  std::shared_ptr<transport::Communicator> communicator() const { return communicator_.lock(); }

 private:
  void settle(c10::ivalue::Future& future, const std::exception_ptr& error) const;

  std::weak_ptr<transport::Communicator> communicator_;
  std::vector<at::Tensor> outputs_;
  std::shared_ptr<trace::Span> span_;
  // This is made on request, since most callers never ask.
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::optional<std::exception_ptr> outcome_;
};

// A send or a receive. Its clock starts when it is first waited for or asked about.
class MessageWork final : public Work {
 public:
  // `peer` may be PointToPoint::kAnyone for a receive.
  static c10::intrusive_ptr<MessageWork> begin(
      const std::shared_ptr<transport::Communicator>& communicator, shm::CallKind kind,
      const at::Tensor& tensor, int peer, int tag, shm::Duration timeout);

  using Work::Work;

  bool wait(std::chrono::milliseconds timeout) override;
  bool isCompleted() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  int sourceRank() const override { return peer_; }

 private:
  void watch() const;

  transport::PointToPoint::Handle transfer_;
  shm::Duration timeout_{};
  std::atomic<int> peer_ = transport::PointToPoint::kAnyone;
};

}  // namespace shardwise::comm
