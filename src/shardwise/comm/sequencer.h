#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace shardwise::comm {

// Runs jobs one at a time in the order they were given, each either on the caller's thread or on a
// background thread that starts when it is first needed.
class Sequencer {
 public:
  using Job = std::function<void()>;
  using Completion = std::function<void(std::exception_ptr)>;

  Sequencer();
  Sequencer(const Sequencer&) = delete;
  Sequencer& operator=(const Sequencer&) = delete;
  ~Sequencer();

  // Waits for the jobs before it. The caller runs its job while it holds the result.
  [[nodiscard]] std::unique_lock<std::mutex> take_turn();

  // `done` gets the job's exception, if any, and may itself give further jobs.
  void post(Job job, Completion done);

  // Waits until no background thread of this process has work, completions included.
  static void wait_for_all();

 private:
  struct Task {
    Job job;
    Completion done;
  };

  struct State {
    std::mutex turn;
    std::mutex mutex;  // Guards the rest.
    std::condition_variable changed;
    std::deque<Task> queue;
    int unfinished = 0;
    bool stopping = false;
    std::thread worker;
  };

  bool is_worker() const;
  std::exception_ptr attempt(const Job& job);
  void work();

  std::unique_ptr<State> state_;
  pid_t owner_;
};

}  // namespace shardwise::comm
