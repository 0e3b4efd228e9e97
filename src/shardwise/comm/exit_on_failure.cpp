#include "shardwise/comm/exit_on_failure.h"

#include <condition_variable>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <utility>

#include "shardwise/shm/watchdog.h"

namespace shardwise::comm {
namespace {

// A rank that is not stuck finds out by itself within this time, and ends in good order.
constexpr shm::Duration kPatience{2000};

// Returns false if a stop is requested before the time is up.
bool sleep_through(shm::Duration time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return !std::condition_variable_any().wait_for(lock, stop, time,
                                                 [&] { return stop.stop_requested(); });
}

}  // namespace

std::optional<Failure> loss_in(const Group& group) {
  const shm::StatusTable& table = group.backend()->communicator().status_table();
  shm::AwaitedMembers lost;
  for (int member = 0; member < table.members().size(); ++member) {
    const shm::Status status = table.status(member);
    if (member != table.rank() && status.state >= shm::MemberState::kFailed)
      lost.push_back({member, status});
  }
  return shm::blame(table, lost, "a step");
}

ExitOnFailure::ExitOnFailure(Group group, std::string prefix) {
  TORCH_CHECK_VALUE(group.backend() != nullptr, "only the shardwise backend knows of lost ranks");
  thread_ = std::jthread(
      [group = std::move(group), prefix = std::move(prefix)](const std::stop_token& stop) {
        while (sleep_through(shm::kWatchdogInterval, stop)) {
          const auto failure = loss_in(group);
          if (!failure || !sleep_through(kPatience, stop)) continue;
          std::cerr << prefix + failure->message + "\n";
          std::_Exit(EXIT_FAILURE);
        }
      });
}

}  // namespace shardwise::comm
