#include "shardwise/plan/task_graph.h"

#include <algorithm>
#include <array>
#include <utility>

namespace shardwise::tasks {
namespace {

using tiling::Demand;
using tiling::Tile;
using tiling::Tiling;
using TaskIds = std::vector<std::size_t>;

// What both passes have: ranks publish, work on tiles, and combine.
class Builder {
 public:
  explicit Builder(const Demand& demand) : demand_(demand), serving_(demand.ranks()) {
    for (int rank = 0; rank < demand.ranks(); ++rank) {
      published_.push_back(end_of(add_for_blocks(Kind::kPublish, rank, {})));
    }
  }

  std::size_t add_after(const TaskIds& earlier, Kind kind, int rank, std::int64_t item) {
    return add({kind, rank, item, {end_of(earlier)}});
  }

  // A task that needs the tokens of `tile`.
  std::size_t add_fetch(Kind kind, const Tile& tile, std::int64_t item) {
    Task task{kind, tile.rank, item};
    for (const int source : sources_of(tile)) task.waits.push_back(published_[source]);
    return add(std::move(task));
  }

  // After `task`, the results of `tile` are there and its weights are no longer read.
  void deliver(const Tile& tile, std::size_t task) {
    std::vector<int> parties = sources_of(tile);
    const int owner = demand_.owner_of(tile.expert);
    if (std::ranges::count(parties, owner) == 0) parties.push_back(owner);
    for (const int party : parties) serving_[party].push_back(task);
  }

  Graph finish() && {
    for (int rank = 0; rank < demand_.ranks(); ++rank) {
      add_for_blocks(Kind::kCombine, rank, {end_of(serving_[rank])});
    }
    return std::move(graph_);
  }

 private:
  std::size_t add(Task task) {
    for (const EventId event : task.waits) {
      std::vector<int>& listeners = graph_.events[event].listeners;
      if (std::ranges::count(listeners, task.rank) == 0) listeners.push_back(task.rank);
    }
    graph_.tasks.push_back(std::move(task));
    return graph_.tasks.size() - 1;
  }

  EventId end_of(const TaskIds& tasks) {
    const EventId event = graph_.events.size();
    graph_.events.push_back({static_cast<std::uint32_t>(tasks.size())});
    for (const std::size_t task : tasks) graph_.tasks[task].signals.push_back(event);
    return event;
  }

  // A rank with no tokens has an empty block, since it must stay for those who read its weights.
  TaskIds add_for_blocks(Kind kind, int rank, const std::vector<EventId>& waits) {
    TaskIds blocks;
    do {
      blocks.push_back(add({kind, rank, std::ssize(blocks), waits}));
    } while (std::ssize(blocks) * kBlockTokens < demand_.tokens_of(rank).size());
    return blocks;
  }

  std::vector<int> sources_of(const Tile& tile) const {
    std::vector<int> sources;
    for (int source = 0; source < demand_.ranks(); ++source) {
      const Interval rows = demand_.rows_of(tile.expert, source);
      if (std::max(rows.start, tile.rows.start) < std::min(rows.stop, tile.rows.stop)) {
        sources.push_back(source);
      }
    }
    return sources;
  }

  const Demand& demand_;
  Graph graph_;
  std::vector<EventId> published_;  // There is one for each rank.
  std::vector<TaskIds> serving_;    // There is a list for each rank.
};

}  // namespace

std::string_view name_of(Kind kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"publish", "combine", "collect", "dispatch", "gate_up", "activation", "down",
       "dispatch_gradient", "down_input_gradient", "activation_gradient", "gate_up_input_gradient",
       "down_weight_gradient", "gate_up_weight_gradient"});
  return kNames[static_cast<std::size_t>(kind)];
}

Graph forward(const Demand& demand, const Tiling& tiling) {
  Builder builder(demand);
  for (std::int64_t item = 0; const Tile& tile : tiling.tiles) {
    std::size_t last = builder.add_fetch(Kind::kDispatch, tile, item);
    for (const Kind kind : {Kind::kGateUp, Kind::kActivation, Kind::kDown}) {
      last = builder.add_after({last}, kind, tile.rank, item);
    }
    builder.deliver(tile, last);
    ++item;
  }
  return std::move(builder).finish();
}

// The tiles of a share add to its weight gradients one after another, and the owner adds the loans
// in their order. So no sum depends on which worker was faster.
Graph backward(const Demand& demand, const Tiling& tiling, Wanted wanted) {
  Builder builder(demand);
  std::vector<TaskIds> summands(demand.experts());
  std::size_t down_sum = 0;
  std::size_t gate_up_sum = 0;
  for (std::int64_t item = 0; const Tile& tile : tiling.tiles) {
    const auto add = [&](Kind kind, const TaskIds& earlier) {
      return builder.add_after(earlier, kind, tile.rank, item);
    };
    const auto add_to_sum = [&](std::size_t& sum, Kind kind, TaskIds earlier) {
      if (!tile.opens_share) earlier.push_back(sum);
      sum = add(kind, earlier);
      summands[tile.expert].push_back(sum);
    };
    const std::size_t fetched = builder.add_fetch(Kind::kDispatchGradient, tile, item);
    const std::size_t activation =
        add(Kind::kActivationGradient, {add(Kind::kDownInputGradient, {fetched})});
    builder.deliver(tile,
                    wanted.tokens ? add(Kind::kGateUpInputGradient, {activation}) : activation);
    if (wanted.down) add_to_sum(down_sum, Kind::kDownWeightGradient, {activation});
    if (wanted.gate_up) {
      add_to_sum(gate_up_sum, Kind::kGateUpWeightGradient, {add(Kind::kDispatch, {activation})});
    }
    ++item;
  }
  for (std::int64_t expert = 0; expert < demand.experts(); ++expert) {
    const bool is_complete =
        !summands[expert].empty() && std::ranges::count(tiling.loans, expert) == 0;
    if (is_complete || !(wanted.gate_up || wanted.down)) continue;
    builder.add_after(summands[expert], Kind::kCollect, demand.owner_of(expert), expert);
  }
  return std::move(builder).finish();
}

std::string to_string(const Graph& graph, int rank) {
  std::string text;
  for (const Task& task : graph.tasks) {
    if (task.rank != rank) continue;
    if (!text.empty()) text += ", ";
    text += std::string(name_of(task.kind)) + " " + std::to_string(task.item);
  }
  return text;
}

}  // namespace shardwise::tasks
