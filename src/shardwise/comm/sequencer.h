#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "shardwise/shm/status_table.h"

namespace shardwise::comm {

// Runs jobs one at a time in the order they were given, each either on the caller's thread or on a
// background thread that starts when it is first needed.
class Sequencer {
 public:
  struct Task {
    std::function<void()> job;
    // These two callbacks may post further jobs. `on_success` ends before any later job begins.
    std::function<void()> on_success{};
    std::function<void(std::exception_ptr)> done{};
  };

  // While it lives, the caller may run its job.
  class Turn {
   public:
    // This first waits for the posted jobs.
    Turn(Sequencer& sequencer, shm::StatusTable& status_table);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Sequencer& sequencer_;
  };

  Sequencer() = default;
  Sequencer(const Sequencer&) = delete;
  Sequencer& operator=(const Sequencer&) = delete;
  ~Sequencer() { stop(); }

  void post(Task task);
  // Waits for the posted jobs. Ctrl-C makes `status_table` give up, since one of them is stuck.
  void drain(shm::StatusTable& status_table);
  // On a background thread, runs its next task if it has one: a completion may wait for that.
  static bool help();

  bool is_idle() const { return state_->unfinished == 0; }
  // True in a signal handler that runs while this thread waits within its turn.
  bool is_mid_turn() const { return state_->holder == std::this_thread::get_id(); }

  // Waits for the jobs and their completions, and ends the background thread.
  void stop();

 private:
  // Shared with the background thread, where a completion may destroy the sequencer.
  struct State {
    std::exception_ptr attempt(const Task& task);
    bool run_next();
    void work();

    std::mutex turn;
    std::atomic<std::thread::id> holder;
    std::atomic<int> unfinished = 0;
    std::mutex mutex;  // Guards the rest, and changes to `unfinished`.
    std::condition_variable changed;
    std::deque<Task> queue;
    std::thread worker;
  };

  bool is_worker() const { return served == state_.get(); }

  // This is the sequencer whose background thread this is, if any.
  static thread_local State* served;

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace shardwise::comm
