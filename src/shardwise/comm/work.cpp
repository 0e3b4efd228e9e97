#include "shardwise/comm/work.h"

#include <mutex>
#include <utility>

#include <ATen/core/jit_type.h>

namespace shardwise::comm {

Work::Work(int rank, c10d::OpType type, std::vector<at::Tensor> outputs)
    : c10d::Work(rank, type), outputs_(std::move(outputs)) {}

void Work::complete(const std::exception_ptr& error) {
  finish(error);
  std::unique_lock lock(mutex_);
  is_settled_ = true;
  const auto future = future_;
  lock.unlock();
  if (future) settle(*future, error);
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  const std::scoped_lock lock(mutex_);
  if (!future_) {
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    if (is_settled_) settle(*future_, exception_);
  }
  return future_;
}

void Work::settle(c10::ivalue::Future& future, const std::exception_ptr& error) const {
  if (error) {
    future.setError(error);
  } else {
    future.markCompleted(c10::IValue(outputs_));
  }
}

}  // namespace shardwise::comm
