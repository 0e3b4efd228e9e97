#include "shardwise/shm/watchdog.h"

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

std::vector<int> job_ranks_of(const StatusTable& status_table, std::vector<int> members) {
  for (int& member : members) member = status_table.members().job_ranks[member];
  return members;
}

std::string while_waiting(const StatusTable& status_table, const std::string& call) {
  return ", while " + status_table.members().name_of(status_table.rank()) + " waited in " +
         (call.empty() ? status_table.last_call(status_table.rank()) : call);
}

std::string last_calls(const StatusTable& status_table, const std::vector<int>& members) {
  std::string text;
  for (const int member : members) {
    text += "\n  " + status_table.members().name_of(member) + " last called " +
            status_table.last_call(member);
  }
  return text;
}

template <class Predicate>
std::vector<int> members_where(const AwaitedMembers& awaited_members, const Predicate& holds) {
  std::vector<int> members;
  for (const AwaitedMember& awaited : awaited_members) {
    if (holds(awaited.status)) members.push_back(awaited.member);
  }
  return members;
}

// A member whose own teardown was called off knows that the others' will be too.
bool is_going(const StatusTable& status_table, const Status& status) {
  return status.state == MemberState::kLeft ||
         ((status.state == MemberState::kDraining || status.state == MemberState::kLeaving) &&
          status.teardowns > status_table.status(status_table.rank()).teardowns);
}

}  // namespace

// Causes come before their consequences: a death makes others give up, and then leave.
std::optional<Failure> blame(const StatusTable& status_table, const AwaitedMembers& awaited_members,
                             const std::string& call) {
  const auto failure_of = [&](const std::vector<int>& members, const std::string& cause) {
    return Failure::of_ranks(job_ranks_of(status_table, members),
                             cause + while_waiting(status_table, call));
  };

  const std::vector<int> dead = members_where(
      awaited_members, [](const Status& status) { return status.state == MemberState::kDead; });
  if (!dead.empty()) {
    return failure_of(dead, status_table.members().is_neighbour(dead.front())
                                ? "exited or was killed"
                                : "exited or was killed, or its host was lost");
  }
  for (const auto& [member, status] : awaited_members) {
    if (status.state != MemberState::kFailed) continue;
    Failure theirs = status.failure.load();
    const int own_rank = status_table.members().job_ranks[status_table.rank()];
    const bool is_shared =
        theirs.kind != Failure::Kind::kOther && std::ranges::count(theirs.ranks, own_rank) == 0;
    return is_shared ? theirs : failure_of({member}, "gave up (" + theirs.message + ")");
  }
  const std::vector<int> gone = members_where(
      awaited_members, [&](const Status& status) { return is_going(status_table, status); });
  if (!gone.empty()) return failure_of(gone, "left the process group");
  return std::nullopt;
}

Failure timeout_failure(const StatusTable& status_table, const std::vector<int>& members,
                        Duration timeout, const std::string& call) {
  const std::string waiting = while_waiting(status_table, call);
  if (members.empty()) return {"the timeout of " + seconds(timeout) + " ran out" + waiting};
  return Failure::of_ranks(job_ranks_of(status_table, members),
                           "did not arrive within the timeout of " + seconds(timeout) + waiting +
                               last_calls(status_table, members));
}

std::optional<Failure> Watchdog::check(const StatusTable& status_table,
                                       AwaitedMembers awaited_members, const std::string& call) {
  if (!start_) start_ = Clock::now() - kWatchdogInterval;
  const auto has_gone = [&](const AwaitedMember& awaited) {
    return is_going(status_table, awaited.status);
  };
  if (need_ == Need::kAny && !std::ranges::all_of(awaited_members, has_gone)) {
    std::erase_if(awaited_members, has_gone);
  }
  if (auto failure = blame(status_table, awaited_members, call)) return failure;

  const std::vector<int> late = members_where(awaited_members, [](const Status&) { return true; });
  const auto waited = Clock::now() - *start_;
  if (waited >= timeout_) return timeout_failure(status_table, late, timeout_, call);
  if (const Duration due = status_table.members().report_after * (1U << reports_); waited >= due) {
    ++reports_;
    std::cerr << "shardwise: " + status_table.members().name_of(status_table.rank()) +
                     " has waited " + seconds(due) + " in " + call +
                     "; still missing: " + describe_ranks(job_ranks_of(status_table, late)) +
                     last_calls(status_table, late) + "\n";
  }
  return std::nullopt;
}

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void check_interrupt() {
  if (auto* check = interrupt_check.load()) check();
}

void check_interrupt(StatusTable& status_table) {
  try {
    check_interrupt();
  } catch (...) {
    status_table.give_up({status_table.members().name_of(status_table.rank()) +
                          " was interrupted in " + status_table.last_call(status_table.rank())});
    throw;
  }
}

}  // namespace shardwise::shm
