#include "shardwise/plan/placement_trials.h"

#include <algorithm>
#include <utility>

namespace shardwise {
namespace {

constexpr std::size_t kMostTrials = 150;

using PlacementList = std::vector<Placement>;

PlacementList placements_for(const TrialOperand& operand) {
  PlacementList placements{Replicate{}};
  for (std::int64_t dim = 0; dim < operand.ndim; ++dim) placements.emplace_back(Shard{dim});
  for (std::int64_t dim = 0; dim < operand.ndim; ++dim) {
    placements.emplace_back(StridedShard{dim, 2});
  }
  for (const Reduction reduction : {Reduction::kSum, Reduction::kMax, Reduction::kMin}) {
    if (operand.may_be_partial) placements.emplace_back(Partial{reduction});
  }
  return placements;
}

// Returns none if there would be too many.
std::vector<PlacementList> all_trials(std::span<const PlacementList> choices) {
  std::vector<PlacementList> trials(1);
  for (const PlacementList& own : choices) {
    if (trials.size() * own.size() > kMostTrials) return {};
    for (const PlacementList& start : std::exchange(trials, {})) {
      for (const Placement& placement : own) trials.emplace_back(start).push_back(placement);
    }
  }
  return trials;
}

}  // namespace

std::vector<PlacementList> placement_trials(std::span<const TrialOperand> operands,
                                            const std::function<std::size_t(std::size_t)>& draw) {
  std::vector<PlacementList> choices(operands.size());
  std::ranges::transform(operands, choices.begin(), placements_for);
  std::vector<PlacementList> trials = all_trials(choices);
  if (!trials.empty()) return trials;

  PlacementList distinct;
  for (std::size_t index = 0; index < choices.size(); ++index) {
    for (const Placement& placement : choices[index]) {
      trials.emplace_back(choices.size(), Replicate{})[index] = placement;
      if (std::ranges::count(distinct, placement) == 0) distinct.push_back(placement);
    }
  }
  const auto add_trial = [&](const auto& choose) {
    std::ranges::transform(choices, trials.emplace_back(choices.size()).begin(), choose);
  };
  for (const Placement& placement : distinct) {
    add_trial([&](const PlacementList& own) {
      return std::ranges::count(own, placement) > 0 ? placement : Replicate{};
    });
  }
  for (std::size_t count = 0; count < kMostTrials / 2; ++count) {
    add_trial([&](const PlacementList& own) { return own.at(draw(own.size())); });
  }
  return trials;
}

}  // namespace shardwise
