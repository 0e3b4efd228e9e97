#include "shardwise/comm/work.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <utility>

#include <ATen/core/jit_type.h>
#include <ATen/record_function.h>

#include "shardwise/comm/flat.h"
#include "shardwise/comm/sequencer.h"

namespace shardwise::comm {
namespace {

struct Naming {
  c10d::OpType type;
  const char* profiled_as;
};

const Naming& naming_of(shm::CallKind kind) {
  using enum c10d::OpType;
  static constexpr auto kNamings = std::to_array<Naming>({
      {BARRIER, "shardwise:barrier"},
      {BROADCAST, "shardwise:broadcast"},
      {REDUCE, "shardwise:reduce"},
      {ALLREDUCE, "shardwise:all_reduce"},
      {GATHER, "shardwise:gather"},
      {ALLGATHER, "shardwise:all_gather"},
      {SCATTER, "shardwise:scatter"},
      {REDUCE_SCATTER, "shardwise:reduce_scatter"},
      {ALLTOALL, "shardwise:all_to_all"},
      {SEND, "shardwise:send"},
      {RECV, "shardwise:recv"},
  });
  return kNamings.at(static_cast<std::size_t>(kind));
}

}  // namespace

Work::Work(const std::shared_ptr<transport::Communicator>& communicator, shm::CallKind kind,
           at::TensorList inputs, at::TensorList outputs)
    : c10d::Work(communicator->rank(), naming_of(kind).type,
                 at::hasCallbacks() ? naming_of(kind).profiled_as : nullptr,
                 at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
      communicator_(communicator),
      outputs_(outputs.vec()),
      span_(trace::Span::open([&] {
        return trace::Event{name_of(kind), inputs.vec(), outputs_,
                            communicator->members().job_ranks};
      })) {}

void Work::start() {
  if (span_) span_->restart();
}

void Work::report() {
  if (const auto span = std::move(span_)) span->close();
}

void Work::complete(const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  outcome_ = error;
  const auto future = future_;
  lock.unlock();
  finish(error);  // This comes first, since a callback of the future may wait for this work.
  if (future) settle(*future, error);
}

bool Work::wait(std::chrono::milliseconds timeout) {
  while (!c10d::Work::isCompleted() && Sequencer::help()) continue;
  const shm::Waiting waiting;
  const bool is_limited = timeout > kNoTimeout;
  std::unique_lock lock(mutex_);
  for (shm::Duration waited{}; !completed_;) {
    const auto slice =
        is_limited ? std::min(timeout - waited, shm::kWatchdogInterval) : shm::kWatchdogInterval;
    if (cv_.wait_for(lock, slice, [&] { return completed_; })) break;
    waited += slice;
    lock.unlock();
    if (const auto alive = communicator()) {
      shm::check_interrupt(alive->status_table());
      if (is_limited && waited >= timeout) {
        raise(shm::timeout_failure(alive->status_table(), alive->stragglers(), timeout, {}));
      }
    }
    lock.lock();
  }
  const auto future = future_;
  lock.unlock();
  if (future) future->wait();
  return c10d::Work::wait(kNoTimeout);
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  const std::scoped_lock lock(mutex_);
  if (!future_) {
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    if (outcome_) settle(*future_, *outcome_);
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

c10::intrusive_ptr<MessageWork> MessageWork::begin(
    const std::shared_ptr<transport::Communicator>& communicator, shm::CallKind kind,
    const at::Tensor& tensor, int peer, int tag, shm::Duration timeout) {
  const bool is_send = kind == shm::CallKind::kSend;
  const Flat flat(tensor, is_send ? Flat::kRead : Flat::kWritten);
  const at::TensorList tensors(tensor);
  auto work =
      c10::make_intrusive<MessageWork>(communicator, kind, is_send ? tensors : at::TensorList{},
                                       is_send ? at::TensorList{} : tensors);
  work->timeout_ = timeout;
  const auto done = [work, flat](int other, const std::optional<Failure>& failure) {
    std::exception_ptr error;
    try {
      if (failure) raise(*failure);
      flat.write_back();
    } catch (...) {
      error = std::current_exception();
    }
    work->peer_ = other;
    if (!error) work->report();
    work->complete(error);
  };
  transport::PointToPoint& point_to_point = communicator->point_to_point();
  work->transfer_ = is_send ? point_to_point.send(flat.input(), flat.dtype(), peer, tag, done)
                            : point_to_point.receive(flat.output(), flat.dtype(), peer, tag, done);
  return work;
}

void MessageWork::watch() const {
  if (const auto alive = communicator()) alive->point_to_point().watch(transfer_, timeout_);
}

bool MessageWork::wait(std::chrono::milliseconds timeout) {
  if (const auto alive = communicator()) {
    alive->point_to_point().watch(transfer_, std::max(timeout_, timeout));
    alive->point_to_point().wait(transfer_,
                                 timeout > kNoTimeout ? std::optional(timeout) : std::nullopt);
  }
  return Work::wait(kNoTimeout);
}

bool MessageWork::isCompleted() {
  watch();
  return Work::isCompleted();
}

c10::intrusive_ptr<c10::ivalue::Future> MessageWork::getFuture() {
  watch();
  return Work::getFuture();
}

}  // namespace shardwise::comm
