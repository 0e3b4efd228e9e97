#pragma once

// How a member waits: it spins briefly, then sleeps, and wakes at intervals to see whether those
// that it waits for can still come.

#include <optional>
#include <string>
#include <vector>

#include "shardwise/shm/roster.h"

namespace shardwise::shm {

inline constexpr Duration kWatchInterval{50};

// A member that is waited for. Take its status before making sure that it has not come, since it
// may do its part and then leave in good faith.
struct Absentee {
  int member = 0;
  Status status;
};
using Absentees = std::vector<Absentee>;

// The failure of those absentees that will never come, if any. One that gave up because of another
// rank passes the blame on to it. `call` is what this member waits in: by default its last.
std::optional<Failure> blame(const Roster& roster, const Absentees& absentees,
                             const std::string& call = {});

// The failure of `members`, who did not come within `timeout`.
Failure lateness(const Roster& roster, const std::vector<int>& members, Duration timeout,
                 const std::string& call);

// The clock of one wait.
class Watch {
 public:
  enum class Need : std::uint8_t { kAll, kAny };

  explicit Watch(Duration timeout, Need need = Need::kAll) : timeout_(timeout), need_(need) {}

  // The failure that ends the wait, if any. Reports a wait that outlasts the group's patience.
  std::optional<Failure> look(const Roster& roster, Absentees absentees, const std::string& call);

 private:
  Duration timeout_;
  Need need_;
  std::optional<Clock::time_point> start_;  // Most waits end before the first look.
  unsigned reports_ = 0;
};

// `check` is called at intervals by every sleeping wait, and throws to end it. Bindings install one
// that looks for Ctrl-C.
void set_interrupt_check(void (*check)());
void check_interrupt();
// The same for a wait within a call, which cannot be taken back: the member gives up.
void check_interrupt(Roster& roster);

template <class Ready>
bool spin_until(const Ready& is_ready) {
  // Well above the time to wake an idle core. Otherwise a member that was woken is so late for the
  // next round that the others fall asleep in turn, and so on for every round of a long call.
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
void wait_until(Roster& roster, const futex::Word& word, futex::Word& sleepers,
                const Ready& is_ready, const Look& look, Duration interval = kWatchInterval) {
  if (roster.may_spin() ? spin_until(is_ready) : is_ready()) return;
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
    roster.check();
    check_interrupt(roster);
    look();
  }
}

// The same for news that rings this member's bell.
template <class Ready, class Look>
void wait_until(Roster& roster, const Ready& is_ready, const Look& look,
                Duration interval = kWatchInterval) {
  futex::Bell& bell = roster.bell(roster.rank());
  wait_until(roster, bell.rings, bell.sleepers, is_ready, look, interval);
}

}  // namespace shardwise::shm
