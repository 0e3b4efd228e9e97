#pragma once

#include <pthread.h>

#include <atomic>

namespace shardwise::shm {

// The process that made an object. A forked child gets a copy of the object without its threads,
// and must neither use it nor tidy it up. Asking costs no system call.
class OwningProcess {
 public:
  OwningProcess() {
    [[maybe_unused]] static const int kOnce = pthread_atfork(nullptr, nullptr, [] { ++forks(); });
  }

  bool is_this_process() const { return generation_ == forks().load(std::memory_order_relaxed); }

 private:
  static std::atomic<int>& forks() {
    static std::atomic<int> count{0};
    return count;
  }

  int generation_ = forks();
};

}  // namespace shardwise::shm
