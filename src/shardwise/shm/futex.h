#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>

// std::atomic's own wait has no timeout and does not reach other processes.
namespace shardwise::shm::futex {

using Word = std::atomic<std::uint32_t>;

// Sleeps while `word` holds `seen`, for at most `limit`. May return early.
inline void wait(const Word& word, std::uint32_t seen, std::chrono::milliseconds limit) {
  const timespec span{.tv_sec = limit.count() / 1000, .tv_nsec = limit.count() % 1000 * 1'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &span, nullptr, 0);
}

inline void wake_all(const Word& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Says that there may be news. With nobody asleep on it, ringing makes no system call.
struct Doorbell {
  Word rings;
  Word sleepers;

  void ring() {
    ++rings;
    if (sleepers > 0) wake_all(rings);
  }
};

}  // namespace shardwise::shm::futex
