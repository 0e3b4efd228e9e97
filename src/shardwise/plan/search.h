#pragma once

// Finds the fastest strategies that fit in memory.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shardwise/plan/peak_memory.h"
#include "shardwise/plan/strategy.h"

namespace shardwise::planner {

// An estimate may be this much too low, so a run fits only if that much is left.
inline constexpr double kMemoryMargin = 0.05;

// What the user has set. The search chooses the rest.
struct Constraints {
  std::optional<std::int64_t> pipeline{};
  std::optional<std::int64_t> replicate{};
  std::optional<std::int64_t> shard{};
  std::optional<std::int64_t> context{};
  std::optional<std::int64_t> tensor{};
  std::optional<std::int64_t> expert{};
  std::optional<pipeline::Family> schedule{};
  std::optional<bool> sequence{};
  bool pooled = true;
  std::optional<std::int64_t> micro_batch{};
  std::optional<std::int64_t> recompute{};
  std::optional<double> activation_budget{};
  bool may_offload = false;  // Whether it may choose a budget if there is none.
};

struct Estimate {
  std::size_t cluster = 0;  // This is an index into those that were searched.
  Strategy strategy{};
  Memory memory{};
  double step_seconds = 0;
  bool fits = false;
};

// Returns up to `count` layouts, each with its best microbatch, recomputation and budget. Those
// that fit come first, from the fastest on, and then the others, from the smallest on. It is empty
// if no layout meets the constraints.
std::vector<Estimate> search(const Workload& workload, std::span<const Cluster> clusters,
                             const Constraints& constraints, std::size_t count);

}  // namespace shardwise::planner
