#pragma once

// Runs one rank's tasks of a graph on any number of workers. It knows nothing of torch.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "shardwise/plan/task_graph.h"
#include "shardwise/shm/watchdog.h"

namespace shardwise::moe {

// Shared memory in which each rank has a counter for every event. Whoever ends a task adds to the
// listeners' counters. A rank clears its own when it is done, so one scoreboard serves graph after
// graph as long as the ranks meet in between.
class Scoreboard {
 public:
  struct alignas(shm::kCacheLine) RankState {
    std::atomic<std::uint64_t> last_pass;  // This is the last pass that the rank has finished.
    std::atomic<shm::Clock::rep> seen_idle;
  };

  static std::size_t bytes_for(const tasks::Graph& graph, int ranks);
  // `memory` is zeroed at first.
  Scoreboard(shm::Output memory, int ranks);

  RankState& state_of(int rank) const;
  std::atomic<std::uint32_t>& counter(int rank, tasks::EventId event) const;

 private:
  std::byte* memory_;
  std::size_t stride_;
};

class Scheduler {
 public:
  struct Pass {
    // The number is above that of any earlier pass, and the same on all ranks.
    std::uint64_t number;
    std::string name;
    shm::Duration timeout;
  };

  Scheduler(const tasks::Graph& graph, Scoreboard scoreboard, shm::StatusTable& status_table,
            Pass pass);

  // Each worker calls this. It returns when no task is left to take, or something has failed.
  void work(int worker, const std::function<void(const tasks::Task&)>& execute) noexcept;
  // Call this after the workers have returned. It throws the first failure, which the other ranks
  // then get too.
  void finish();

 private:
  const tasks::Task* take_next(int worker);
  std::size_t first_ready() const;
  bool is_over() const { return has_failed_ || first_open_ == tasks_.size(); }
  void wait_for_work(int worker);
  shm::AwaitedMembers awaited_members() const;
  void signal(const tasks::Task& task);
  void fail(const std::string& cause);

  const tasks::Graph& graph_;
  Scoreboard scoreboard_;
  shm::StatusTable& status_table_;
  Pass pass_;

  std::vector<const tasks::Task*> tasks_;  // These are this rank's tasks.
  std::vector<std::atomic<bool>> is_taken_;
  std::atomic<std::size_t> first_open_ = 0;  // All tasks before this one are taken.
  std::atomic<int> busy_workers_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
};

}  // namespace shardwise::moe
