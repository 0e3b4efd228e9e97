#include "shardwise/comm/sequencer.h"

#include <pthread.h>

#include <utility>

#include "shardwise/shm/watchdog.h"

namespace shardwise::comm {

thread_local Sequencer::State* Sequencer::served = nullptr;

Sequencer::Turn::Turn(Sequencer& sequencer, shm::StatusTable& status_table)
    : sequencer_(sequencer) {
  State& state = *sequencer.state_;
  if (sequencer.is_mid_turn()) {
    raise({"a signal handler cannot call a collective on a group whose call it has interrupted"});
  }
  sequencer.drain(status_table);
  state.turn.lock();
  state.holder.store(std::this_thread::get_id(), std::memory_order_relaxed);
}

Sequencer::Turn::~Turn() {
  sequencer_.state_->holder.store({}, std::memory_order_relaxed);
  sequencer_.state_->turn.unlock();
}

void Sequencer::drain(shm::StatusTable& status_table) {
  while (!is_idle() && !is_worker()) {
    const shm::Waiting waiting;
    std::unique_lock lock(state_->mutex);
    if (state_->changed.wait_for(lock, shm::kWatchdogInterval, [&] { return is_idle(); })) break;
    lock.unlock();
    shm::check_interrupt(status_table);
  }
}

bool Sequencer::help() { return served != nullptr && served->run_next(); }

void Sequencer::post(Task task) {
  if (is_worker()) {
    // A completion that waited for a queued job would wait for itself.
    const std::exception_ptr error = state_->attempt(task);
    if (task.done) task.done(error);
    return;
  }
  const std::scoped_lock lock(state_->mutex);
  if (!state_->worker.joinable()) state_->worker = std::thread([state = state_] { state->work(); });
  state_->queue.push_back(std::move(task));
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

std::exception_ptr Sequencer::State::attempt(const Task& task) {
  try {
    const std::scoped_lock lock(turn);
    task.job();
  } catch (...) {
    return std::current_exception();
  }
  if (task.on_success) task.on_success();
  return nullptr;
}

bool Sequencer::State::run_next() {
  std::unique_lock lock(mutex);
  if (queue.empty()) return false;
  const Task task = std::move(queue.front());
  queue.pop_front();
  lock.unlock();

  const std::exception_ptr error = attempt(task);
  lock.lock();
  --unfinished;
  lock.unlock();
  changed.notify_all();
  if (task.done) task.done(error);
  return true;
}

void Sequencer::State::work() {
  served = this;
  pthread_setname_np(pthread_self(), "shardwise");
  do {
    std::unique_lock lock(mutex);
    const auto is_dismissed = [&] { return worker.get_id() != std::this_thread::get_id(); };
    changed.wait(lock, [&] { return is_dismissed() || !queue.empty(); });
  } while (run_next());
}

}  // namespace shardwise::comm
