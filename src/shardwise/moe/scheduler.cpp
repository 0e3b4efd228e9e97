#include "shardwise/moe/scheduler.h"

#include <algorithm>
#include <utility>

#include "shardwise/moe/profile.h"

namespace shardwise::moe {
namespace {

using Counter = std::atomic<std::uint32_t>;

std::vector<const tasks::Task*> tasks_of(const tasks::Graph& graph, int rank) {
  std::vector<const tasks::Task*> own;
  for (const tasks::Task& task : graph.tasks) {
    if (task.rank == rank) own.push_back(&task);
  }
  return own;
}

shm::Clock::duration now() { return shm::Clock::now().time_since_epoch(); }

}  // namespace

std::size_t Scoreboard::bytes_for(const tasks::Graph& graph, int ranks) {
  const std::size_t counters = graph.events.size() * sizeof(Counter);
  return ranks * (sizeof(RankState) + shm::round_up(counters, shm::kCacheLine));
}

Scoreboard::Scoreboard(shm::Output memory, int ranks)
    : memory_(memory.data()), stride_(shm::round_down(memory.size() / ranks, shm::kCacheLine)) {}

Scoreboard::RankState& Scoreboard::state_of(int rank) const {
  return *reinterpret_cast<RankState*>(memory_ + (rank * stride_));
}

Counter& Scoreboard::counter(int rank, tasks::EventId event) const {
  return reinterpret_cast<Counter*>(&state_of(rank) + 1)[event];
}

Scheduler::Scheduler(const tasks::Graph& graph, Scoreboard scoreboard,
                     shm::StatusTable& status_table, Pass pass)
    : graph_(graph),
      scoreboard_(scoreboard),
      status_table_(status_table),
      pass_(std::move(pass)),
      tasks_(tasks_of(graph, status_table.rank())),
      is_taken_(tasks_.size()) {}

void Scheduler::work(int worker, const std::function<void(const tasks::Task&)>& execute) noexcept {
  try {
    while (const tasks::Task* task = take_next(worker)) {
      ++busy_workers_;
      execute(*task);
      signal(*task);
      --busy_workers_;
    }
  } catch (const std::exception& error) {
    fail(error.what());
  } catch (...) {
    fail("an unknown exception");
  }
}

void Scheduler::finish() {
  if (failure_) std::rethrow_exception(failure_);
  // This rank has waited for each event that it listens to, so no signal is still to come.
  for (const tasks::Task* task : tasks_) {
    for (const tasks::EventId event : task->waits)
      scoreboard_.counter(status_table_.rank(), event) = 0;
  }
  scoreboard_.state_of(status_table_.rank()).last_pass = pass_.number;
}

const tasks::Task* Scheduler::take_next(int worker) {
  while (!is_over()) {
    const std::size_t index = first_ready();
    if (index == tasks_.size()) {
      wait_for_work(worker);
    } else if (!is_taken_[index].exchange(true)) {
      for (std::size_t open = first_open_; open < tasks_.size() && is_taken_[open];) {
        if (first_open_.compare_exchange_weak(open, open + 1)) ++open;
      }
      if (is_over()) status_table_.doorbell(status_table_.rank()).ring();
      return tasks_[index];
    }
  }
  return nullptr;
}

std::size_t Scheduler::first_ready() const {
  const auto has_happened = [&](tasks::EventId event) {
    return scoreboard_.counter(status_table_.rank(), event) == graph_.events[event].count;
  };
  std::size_t index = first_open_;
  for (; index < tasks_.size(); ++index) {
    if (!is_taken_[index] && std::ranges::all_of(tasks_[index]->waits, has_happened)) break;
  }
  return index;
}

void Scheduler::wait_for_work(int worker) {
  const profile::Scope waiting(
      [&] { return profile::Span{"wait", profile::Activity::kWaiting, worker, pass_.name}; });
  const auto has_news = [&] { return is_over() || first_ready() < tasks_.size(); };
  shm::Watchdog watchdog(pass_.timeout);
  shm::wait_until(status_table_, has_news, [&] {
    if (busy_workers_ > 0) {
      watchdog = shm::Watchdog(pass_.timeout);
      return;
    }
    scoreboard_.state_of(status_table_.rank()).seen_idle = now().count();
    const shm::AwaitedMembers others = awaited_members();
    if (has_news()) return;
    if (const auto failure = watchdog.check(status_table_, others, pass_.name))
      status_table_.fail(*failure);
  });
}

// The ranks that are still in the pass, but for those that only wait as this one does.
shm::AwaitedMembers Scheduler::awaited_members() const {
  constexpr auto kIdleFor = 5 * shm::kWatchdogInterval;
  shm::AwaitedMembers found;
  for (int rank = 0; rank < status_table_.members().size(); ++rank) {
    const shm::Status status = status_table_.status(rank).for_collectives();
    const Scoreboard::RankState& state_of = scoreboard_.state_of(rank);
    const bool is_idle = status.state == shm::MemberState::kPresent &&
                         now() - shm::Clock::duration(state_of.seen_idle) < kIdleFor;
    if (rank != status_table_.rank() && state_of.last_pass != pass_.number && !is_idle) {
      found.push_back({rank, status});
    }
  }
  return found;
}

void Scheduler::signal(const tasks::Task& task) {
  for (const tasks::EventId id : task.signals) {
    const tasks::Event& event = graph_.events[id];
    for (const int listener : event.listeners) {
      if (++scoreboard_.counter(listener, id) == event.count)
        status_table_.doorbell(listener).ring();
    }
  }
}

void Scheduler::fail(const std::string& cause) {
  if (has_failed_.exchange(true)) return;
  failure_ = std::current_exception();
  status_table_.give_up({status_table_.members().name_of(status_table_.rank()) + " failed in " +
                         pass_.name + ": " + cause.substr(0, cause.find('\n'))});
  status_table_.doorbell(status_table_.rank()).ring();
}

}  // namespace shardwise::moe
