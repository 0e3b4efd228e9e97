#pragma once

#include <chrono>

namespace shardwise::shm {

// While one lives, this thread counts as waiting for other ranks. The slowest rank waits least.
class Waiting {
 public:
  using Clock = std::chrono::steady_clock;

  Waiting() = default;
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();

  // All that this thread has waited so far.
  static Clock::duration total();

 private:
  Clock::time_point start_ = Clock::now();
};

}  // namespace shardwise::shm
