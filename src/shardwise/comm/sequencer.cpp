#include "shardwise/comm/sequencer.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <utility>

namespace shardwise::comm {
namespace {

std::atomic<int> tasks_in_process{0};
thread_local const Sequencer* served_by_this_thread = nullptr;

}  // namespace

Sequencer::Sequencer() : state_(std::make_unique<State>()), owner_(getpid()) {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { tasks_in_process = 0; }); });
}

Sequencer::~Sequencer() {
  if (getpid() != owner_) {
    // A forked child has no worker to stop, and destroying what the worker waits on would block.
    [[maybe_unused]] const State* leaked = state_.release();
    return;
  }
  {
    const std::scoped_lock lock(state_->mutex);
    state_->stopping = true;
  }
  state_->changed.notify_all();
  if (state_->worker.joinable()) state_->worker.join();
}

bool Sequencer::is_worker() const { return served_by_this_thread == this; }

std::unique_lock<std::mutex> Sequencer::take_turn() {
  if (!is_worker()) {
    std::unique_lock lock(state_->mutex);
    state_->changed.wait(lock, [&] { return state_->unfinished == 0; });
  }
  return std::unique_lock(state_->turn);
}

void Sequencer::post(Job job, Completion done) {
  if (is_worker()) {
    // A completion that waited for a queued job would wait for itself.
    done(attempt(job));
    return;
  }
  const std::scoped_lock lock(state_->mutex);
  if (!state_->worker.joinable()) state_->worker = std::thread([this] { work(); });
  state_->queue.push_back({std::move(job), std::move(done)});
  ++state_->unfinished;
  ++tasks_in_process;
  state_->changed.notify_all();
}

void Sequencer::wait_for_all() {
  for (int tasks = tasks_in_process; tasks > 0; tasks = tasks_in_process) {
    tasks_in_process.wait(tasks);
  }
}

std::exception_ptr Sequencer::attempt(const Job& job) {
  const std::scoped_lock turn(state_->turn);
  try {
    job();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

void Sequencer::work() {
  served_by_this_thread = this;
  pthread_setname_np(pthread_self(), "shardwise");
  while (true) {
    std::unique_lock lock(state_->mutex);
    state_->changed.wait(lock, [&] { return state_->stopping || !state_->queue.empty(); });
    if (state_->queue.empty()) return;
    Task task = std::move(state_->queue.front());
    state_->queue.pop_front();
    lock.unlock();

    const std::exception_ptr error = attempt(task.job);
    lock.lock();
    --state_->unfinished;
    lock.unlock();
    state_->changed.notify_all();

    // Both lines may need Python's lock, so nobody who holds it may still be waiting for a turn.
    task.done(error);
    task = {};
    --tasks_in_process;
    tasks_in_process.notify_all();
  }
}

}  // namespace shardwise::comm
