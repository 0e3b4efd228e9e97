#include "shardwise/shm/watch.h"

#include <algorithm>
#include <atomic>
#include <iostream>
#include <sstream>

namespace shardwise::shm {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};

std::string seconds(Duration duration) {
  std::ostringstream text;
  text << std::chrono::duration<double>(duration).count() << " s";
  return text.str();
}

std::vector<int> job_ranks_of(const Roster& roster, std::vector<int> members) {
  for (int& member : members) member = roster.members().job_ranks[member];
  return members;
}

std::string while_waiting(const Roster& roster, const std::string& call) {
  return ", while " + roster.members().name_of(roster.rank()) + " waited in " +
         (call.empty() ? roster.last_call(roster.rank()) : call);
}

std::string last_calls(const Roster& roster, const std::vector<int>& members) {
  std::string text;
  for (const int member : members) {
    text += "\n  " + roster.members().name_of(member) + " last called " + roster.last_call(member);
  }
  return text;
}

template <class Predicate>
std::vector<int> members_where(const Absentees& absentees, const Predicate& holds) {
  std::vector<int> members;
  for (const Absentee& absentee : absentees) {
    if (holds(absentee.status)) members.push_back(absentee.member);
  }
  return members;
}

// A member whose own teardown was called off knows that the others' will be too.
bool is_going(const Roster& roster, const Status& status) {
  return status.presence == Presence::kLeft ||
         ((status.presence == Presence::kDraining || status.presence == Presence::kLeaving) &&
          status.teardowns > roster.status(roster.rank()).teardowns);
}

}  // namespace

// Causes come before their consequences: a death makes others give up, and then leave.
std::optional<Failure> blame(const Roster& roster, const Absentees& absentees,
                             const std::string& call) {
  const auto failure_of = [&](const std::vector<int>& members, const std::string& cause) {
    return Failure::of_ranks(job_ranks_of(roster, members), cause + while_waiting(roster, call));
  };

  const std::vector<int> dead = members_where(
      absentees, [](const Status& status) { return status.presence == Presence::kDead; });
  if (!dead.empty()) {
    return failure_of(dead, roster.members().is_neighbour(dead.front())
                                ? "exited or was killed"
                                : "exited or was killed, or its host was lost");
  }
  for (const auto& [member, status] : absentees) {
    if (status.presence != Presence::kFailed) continue;
    Failure theirs = status.failure.load();
    const int own_rank = roster.members().job_ranks[roster.rank()];
    const bool is_shared =
        theirs.kind != Failure::Kind::kOther && std::ranges::count(theirs.ranks, own_rank) == 0;
    return is_shared ? theirs : failure_of({member}, "gave up (" + theirs.message + ")");
  }
  const std::vector<int> gone =
      members_where(absentees, [&](const Status& status) { return is_going(roster, status); });
  if (!gone.empty()) return failure_of(gone, "left the process group");
  return std::nullopt;
}

Failure lateness(const Roster& roster, const std::vector<int>& members, Duration timeout,
                 const std::string& call) {
  const std::string waiting = while_waiting(roster, call);
  if (members.empty()) return {"the timeout of " + seconds(timeout) + " ran out" + waiting};
  return Failure::of_ranks(job_ranks_of(roster, members), "did not arrive within the timeout of " +
                                                              seconds(timeout) + waiting +
                                                              last_calls(roster, members));
}

std::optional<Failure> Watch::look(const Roster& roster, Absentees absentees,
                                   const std::string& call) {
  if (!start_) start_ = Clock::now() - kWatchInterval;
  const auto has_gone = [&](const Absentee& absentee) { return is_going(roster, absentee.status); };
  if (need_ == Need::kAny && !std::ranges::all_of(absentees, has_gone)) {
    std::erase_if(absentees, has_gone);
  }
  if (auto failure = blame(roster, absentees, call)) return failure;

  const std::vector<int> late = members_where(absentees, [](const Status&) { return true; });
  const auto waited = Clock::now() - *start_;
  if (waited >= timeout_) return lateness(roster, late, timeout_, call);
  if (const Duration due = roster.members().patience * (1U << reports_); waited >= due) {
    ++reports_;
    std::cerr << "shardwise: " + roster.members().name_of(roster.rank()) + " has waited " +
                     seconds(due) + " in " + call +
                     "; still missing: " + describe_ranks(job_ranks_of(roster, late)) +
                     last_calls(roster, late) + "\n";
  }
  return std::nullopt;
}

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void check_interrupt() {
  if (auto* check = interrupt_check.load()) check();
}

void check_interrupt(Roster& roster) {
  try {
    check_interrupt();
  } catch (...) {
    roster.give_up({roster.members().name_of(roster.rank()) + " was interrupted in " +
                    roster.last_call(roster.rank())});
    throw;
  }
}

}  // namespace shardwise::shm
