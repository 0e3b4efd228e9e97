#pragma once

// Which saved activations leave memory during a step, and when each starts back. Time is counted
// in *ticks*: there is one whenever autograd saves a tensor or uses a saved one.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardwise/layout/split.h"

namespace shardwise::plan {

struct Lifetime {
  std::int64_t bytes = 0;
  Interval span;               // The ticks at which only autograd keeps the storage alive.
  std::vector<Interval> uses;  // Those of them at which it must be in memory, in order.

  bool operator==(const Lifetime&) const = default;
};

// Bytes a second, out of memory and back. One transfer runs at a time.
struct Bandwidth {
  double write = 1e9;
  double read = 1e9;
};

struct Trace {
  std::vector<Lifetime> storages;
  std::vector<double> seconds;         // This is the time spent computing up to each tick.
  std::vector<std::int64_t> reserved;  // The part of the budget to leave unused at each tick.
};

struct Action {
  // Writes and fetches start in the background. Memory may be freed once it is written; a drop is
  // the last moment for that, and waits for the write, as an arrival does for the fetch. Within a
  // tick they come in this order.
  enum class Kind : std::uint8_t { kWrite, kDrop, kFetch, kArrive };

  std::int64_t tick = 0;
  Kind kind = Kind::kWrite;
  std::size_t storage = 0;

  auto operator<=>(const Action&) const = default;
};

struct Residency {
  std::vector<Action> actions;  // The actions are sorted.
  // The peak is above the budget only if storages that are in use together are, and is then the
  // least possible.
  std::int64_t peak = 0;
  double stall_seconds = 0;
};

// Takes time n log n in the storages and their uses.
Residency plan_residency(const Trace& trace, std::int64_t budget, Bandwidth bandwidth);

// "1:w0 3:d0 6:f0 8:a0": each action's tick, kind and storage.
std::string to_string(std::span<const Action> actions);

}  // namespace shardwise::plan
