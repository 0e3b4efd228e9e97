#pragma once

// How a member waits: it spins briefly, then sleeps, and wakes at intervals to see whether those
// that it waits for can still come.

#include <optional>
#include <string>
#include <vector>

#include "shardwise/shm/status_table.h"
#include "shardwise/shm/waiting_time.h"

namespace shardwise::shm {

inline constexpr Duration kWatchdogInterval{50};

// A member that is waited for. Take its status before making sure that it has not come, since it
// may do its part and then leave in good faith.
struct AwaitedMember {
  int member = 0;
  Status status;
};
using AwaitedMembers = std::vector<AwaitedMember>;

// Returns the failure of those awaited members that will never come, if any. One that gave up
// because of another rank passes the blame on to it. `call` is what this member waits in, and by
// default its last call.
std::optional<Failure> blame(const StatusTable& status_table, const AwaitedMembers& awaited_members,
                             const std::string& call = {});

// The failure of `members`, who did not come within `timeout`.
Failure timeout_failure(const StatusTable& status_table, const std::vector<int>& members,
                        Duration timeout, const std::string& call);

// Bounds one wait: it ends the wait if a member has failed or the time is up.
class Watchdog {
 public:
  enum class Need : std::uint8_t { kAll, kAny };

  explicit Watchdog(Duration timeout, Need need = Need::kAll) : timeout_(timeout), need_(need) {}

  // Returns the failure that ends the wait, if any. It also prints a note on a wait that lasts
  // long.
  std::optional<Failure> check(const StatusTable& status_table, AwaitedMembers awaited_members,
                               const std::string& call);

 private:
  Duration timeout_;
  Need need_;
  // The clock starts at the first check, since most waits end before that.
  std::optional<Clock::time_point> start_;
  unsigned reports_ = 0;
};

// `check` is called at intervals by every sleeping wait, and throws to end it. Bindings install one
// that looks for Ctrl-C.
void set_interrupt_check(void (*check)());
void check_interrupt();
// This form is for a wait within a call, which cannot be taken back, so the member also gives up.
void check_interrupt(StatusTable& status_table);

template <class Ready>
bool spin_until(const Ready& is_ready) {
  // This is well above the time to wake an idle core. Otherwise a member that was woken is so late
  // for the next round that the others fall asleep in turn, and so on for every round of a long
  // call.
  constexpr auto kSpinTime = std::chrono::microseconds(500);
  std::optional<Clock::time_point> limit;
  do {
    for (int i = 0; i < 32; ++i) {
      if (is_ready()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    if (!limit) limit = Clock::now() + kSpinTime;
  } while (Clock::now() < *limit);
  return false;
}

// Returns when `is_ready()`. Whoever makes it so changes `word`, and wakes its `sleepers`. At
// intervals this calls `look()`, which throws if the wait is in vain.
template <class Ready, class Look>
void wait_until(StatusTable& status_table, const futex::Word& word, futex::Word& sleepers,
                const Ready& is_ready, const Look& look, Duration interval = kWatchdogInterval) {
  if (is_ready()) return;
  const Waiting waiting;
  if (status_table.may_spin() && spin_until(is_ready)) return;
  auto next_look = Clock::now() + interval;
  while (true) {
    ++sleepers;
    const std::uint32_t seen = word;
    const bool was_ready = is_ready();
    if (!was_ready) futex::wait(word, seen, interval);
    --sleepers;
    if (was_ready || is_ready()) return;
    if (Clock::now() < next_look) continue;
    next_look = Clock::now() + interval;
    status_table.check();
    check_interrupt(status_table);
    look();
  }
}

// This form waits for news that rings this member's doorbell.
template <class Ready, class Look>
void wait_until(StatusTable& status_table, const Ready& is_ready, const Look& look,
                Duration interval = kWatchdogInterval) {
  futex::Doorbell& doorbell = status_table.doorbell(status_table.rank());
  wait_until(status_table, doorbell.rings, doorbell.sleepers, is_ready, look, interval);
}

}  // namespace shardwise::shm
