#include "shardwise/shm/signals.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <stdexcept>
#include <string>

#include "shardwise/shm/watchdog.h"

namespace shardwise::shm {
namespace {

constexpr auto kOps = std::to_array<std::string_view>({"set", "add"});
constexpr auto kComparisons = std::to_array<std::string_view>({"eq", "ne", "lt", "le", "gt", "ge"});

template <class Enum>
Enum named(std::string_view name, std::span<const std::string_view> names, std::string argument) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  argument += " must be one of ";
  for (const std::string_view known : names) argument += "'" + std::string(known) + "', ";
  throw std::invalid_argument(argument + "got '" + std::string(name) + "'");
}

bool holds(std::int64_t left, Comparison comparison, std::int64_t right) {
  const std::array results{left == right, left != right, left<right, left <= right, left> right,
                           left >= right};
  return results[static_cast<std::size_t>(comparison)];
}

}  // namespace

SignalOp signal_op_named(std::string_view name) { return named<SignalOp>(name, kOps, "op"); }

Comparison comparison_named(std::string_view name) {
  return named<Comparison>(name, kComparisons, "cmp");
}

template <class Integer>
void signal(StatusTable& status_table, int owner, Integer& flag, Integer value, SignalOp op) {
  status_table.check();
  if (op == SignalOp::kSet) {
    std::atomic_ref(flag).store(value);
  } else {
    std::atomic_ref(flag).fetch_add(value);
  }
  status_table.doorbell(owner).ring();
}

template <class Integer>
Integer wait(StatusTable& status_table, Integer& flag, Comparison comparison, Integer value,
             Duration timeout) {
  status_table.check();
  const auto start = Clock::now();
  Integer seen{};
  bool is_met = false;
  const auto has_come = [&] {
    if (!is_met) seen = std::atomic_ref(flag).load();
    return is_met = holds(seen, comparison, value);
  };

  Watchdog watchdog(timeout + (2 * kWatchdogInterval), Watchdog::Need::kAny);
  const auto look = [&] {
    std::vector<int> others = status_table.members().neighbours();
    std::erase(others, status_table.rank());
    AwaitedMembers awaited_members;
    for (const int member : others)
      awaited_members.push_back({member, status_table.status(member)});
    if (has_come()) return;
    const std::string call = "wait(flag " +
                             std::string(kComparisons[static_cast<std::size_t>(comparison)]) + " " +
                             std::to_string(value) + "), with the flag at " + std::to_string(seen);
    if (Clock::now() - start >= timeout)
      raise(timeout_failure(status_table, others, timeout, call));
    if (const auto failure = watchdog.check(status_table, awaited_members, call))
      status_table.fail(*failure);
  };
  wait_until(status_table, has_come, look, std::min(timeout, kWatchdogInterval));
  return seen;
}

template void signal(StatusTable&, int, std::int32_t&, std::int32_t, SignalOp);
template void signal(StatusTable&, int, std::int64_t&, std::int64_t, SignalOp);
template std::int32_t wait(StatusTable&, std::int32_t&, Comparison, std::int32_t, Duration);
template std::int64_t wait(StatusTable&, std::int64_t&, Comparison, std::int64_t, Duration);

}  // namespace shardwise::shm
