#include "shardwise/comm/sequencer.h"

#include <pthread.h>

#include <utility>

#include "shardwise/shm/watch.h"

namespace shardwise::comm {
namespace {

thread_local const void* served_by_this_thread = nullptr;

}  // namespace

Sequencer::Turn::Turn(Sequencer& sequencer, shm::Roster& roster) : sequencer_(sequencer) {
  State& state = *sequencer.state_;
  if (sequencer.is_mid_turn()) {
    raise({"a signal handler cannot call a collective on a group whose call it has interrupted"});
  }
  while (!sequencer.is_idle() && !sequencer.is_worker()) {
    std::unique_lock lock(state.mutex);
    if (state.changed.wait_for(lock, shm::kWatchInterval, [&] { return sequencer.is_idle(); }))
      break;
    lock.unlock();
    shm::check_interrupt(roster);
  }
  state.turn.lock();
  state.holder.store(std::this_thread::get_id(), std::memory_order_relaxed);
}

Sequencer::Turn::~Turn() {
  sequencer_.state_->holder.store({}, std::memory_order_relaxed);
  sequencer_.state_->turn.unlock();
}

bool Sequencer::is_worker() const { return served_by_this_thread == state_.get(); }

void Sequencer::post(Job job, Completion done) {
  if (is_worker()) {
    // A completion that waited for a queued job would wait for itself.
    done(state_->attempt(job));
    return;
  }
  const std::scoped_lock lock(state_->mutex);
  if (!state_->worker.joinable()) state_->worker = std::thread([state = state_] { state->work(); });
  state_->queue.push_back({std::move(job), std::move(done)});
  ++state_->unfinished;
  state_->changed.notify_all();
}

void Sequencer::stop() {
  std::unique_lock lock(state_->mutex);
  std::thread worker = std::move(state_->worker);
  lock.unlock();
  state_->changed.notify_all();
  if (!worker.joinable()) return;
  if (is_worker()) {
    worker.detach();
  } else {
    worker.join();
  }
}

std::exception_ptr Sequencer::State::attempt(const Job& job) {
  const std::scoped_lock lock(turn);
  try {
    job();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

void Sequencer::State::work() {
  served_by_this_thread = this;
  pthread_setname_np(pthread_self(), "shardwise");
  while (true) {
    std::unique_lock lock(mutex);
    const auto is_dismissed = [&] { return worker.get_id() != std::this_thread::get_id(); };
    changed.wait(lock, [&] { return is_dismissed() || !queue.empty(); });
    if (queue.empty()) return;
    const Task task = std::move(queue.front());
    queue.pop_front();
    lock.unlock();

    const std::exception_ptr error = attempt(task.job);
    lock.lock();
    --unfinished;
    lock.unlock();
    changed.notify_all();

    // This may need Python's lock, so nobody who holds it may still be waiting for a turn.
    task.done(error);
  }
}

}  // namespace shardwise::comm
