#pragma once

// The work of all ranks on one pass through a mixture-of-experts layer. A *task* may start once its
// *events* have happened, and an event happens when a known number of tasks have ended. A task
// waits only for earlier ones, so no graph can deadlock, and of those that are ready the earliest
// is the best to run: its inputs were made last.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardwise/plan/tiling.h"

namespace shardwise::tasks {

enum class Kind : std::uint8_t {
  // These work on a block of the rank's own tokens.
  kPublish,  // Puts them where all ranks can read them.
  kCombine,  // Sums the results of their rows.
  // This works on one of the rank's own experts.
  kCollect,  // Completes the weight gradients with those of the loans.
  // These work on a tile.
  kDispatch,  // Fetches the tokens of its rows.
  kGateUp,
  kActivation,
  kDown,
  kDispatchGradient,
  kDownInputGradient,
  kActivationGradient,
  kGateUpInputGradient,
  kDownWeightGradient,
  kGateUpWeightGradient,
};

std::string_view name_of(Kind kind);
constexpr bool is_on_tile(Kind kind) { return kind >= Kind::kDispatch; }
// The kinds that do not move data compute.
constexpr bool moves_data(Kind kind) {
  return kind <= Kind::kDispatch || kind == Kind::kDispatchGradient;
}

using EventId = std::size_t;

struct Task {
  Kind kind;
  int rank;
  std::int64_t item;  // The block, expert or tile.
  std::vector<EventId> waits{};
  std::vector<EventId> signals{};
};

struct Event {
  std::uint32_t count = 0;
  std::vector<int> listeners{};  // The ranks that wait for it.
};

struct Graph {
  std::vector<Task> tasks;
  std::vector<Event> events;
};

inline constexpr std::int64_t kBlockTokens = 256;

// Which gradients to compute besides that of the routing weights, which costs nothing.
struct Wanted {
  bool tokens = true;
  bool gate_up = true;
  bool down = true;
};

// In both graphs, a rank's last task ends after all reads of its weights.
Graph forward(const tiling::Demand& demand, const tiling::Tiling& tiling);
Graph backward(const tiling::Demand& demand, const tiling::Tiling& tiling, Wanted wanted);

// One rank's tasks with their items: "publish 0, dispatch 0, gate_up 0, ..."
std::string to_string(const Graph& graph, int rank);

}  // namespace shardwise::tasks
