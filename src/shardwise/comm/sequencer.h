#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "shardwise/shm/roster.h"

namespace shardwise::comm {

// Runs jobs one at a time in the order they were given, each either on the caller's thread or on a
// background thread that starts when it is first needed.
class Sequencer {
 public:
  using Job = std::function<void()>;
  using Completion = std::function<void(std::exception_ptr)>;

  // While it lives, the caller may run its job.
  class Turn {
   public:
    // Waits for the jobs before it. Ctrl-C makes `roster` give up, since one of them is stuck.
    Turn(Sequencer& sequencer, shm::Roster& roster);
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

  // `done` gets the job's exception, if any, and may itself give further jobs.
  void post(Job job, Completion done);

  bool is_idle() const { return state_->unfinished == 0; }
  // True in a signal handler that runs while this thread waits within its turn.
  bool is_mid_turn() const { return state_->holder == std::this_thread::get_id(); }

  // Waits for the jobs and their completions, and ends the background thread.
  void stop();

 private:
  struct Task {
    Job job;
    Completion done;
  };

  // Shared with the background thread, where a completion may destroy the sequencer.
  struct State {
    std::exception_ptr attempt(const Job& job);
    void work();

    std::mutex turn;
    std::atomic<std::thread::id> holder;
    std::atomic<int> unfinished = 0;
    std::mutex mutex;  // Guards the rest, and changes to `unfinished`.
    std::condition_variable changed;
    std::deque<Task> queue;
    std::thread worker;
  };

  bool is_worker() const;

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace shardwise::comm
