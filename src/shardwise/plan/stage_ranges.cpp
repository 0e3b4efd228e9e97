#include "shardwise/plan/stage_ranges.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "shardwise/plan/partition.h"
#include "shardwise/plan/text.h"

namespace shardwise::pipeline {
namespace {

void check_enough_layers(std::int64_t layers, std::span<const int> placement) {
  const std::int64_t stages = std::ssize(placement);
  if (stages <= layers) return;
  const int ranks = std::ranges::max(placement) + 1;
  const std::int64_t per_rank = stages / ranks;
  std::string advice;
  if (layers >= per_rank) advice = "at most " + std::to_string(layers / per_rank) + " rank(s)";
  if (per_rank > 1) {
    advice += advice.empty() ? "" : ", or ";
    advice += "gpipe or 1f1b on at most " + std::to_string(layers) + " rank(s)";
  }
  throw std::invalid_argument(std::to_string(stages) + " stages on " + std::to_string(ranks) +
                              " rank(s) are more than the model's " + std::to_string(layers) +
                              " layer(s); use " + advice);
}

}  // namespace

std::vector<Interval> stage_ranges(std::span<const double> costs, std::span<const int> placement,
                                   std::optional<std::vector<std::int64_t>> boundaries) {
  const std::int64_t layers = std::ssize(costs);
  check_enough_layers(layers, placement);
  if (!boundaries) {
    const std::vector<int> starts = partition(costs, placement);
    boundaries.emplace(starts.begin() + 1, starts.end());
  }
  std::vector<Interval> ranges{{0, layers}};
  for (const std::int64_t boundary : *boundaries) {
    ranges.back().stop = boundary;
    ranges.push_back({boundary, layers});
  }
  const auto is_empty = [](const Interval& range) { return range.stop <= range.start; };
  if (ranges.size() != placement.size() || std::ranges::any_of(ranges, is_empty)) {
    throw std::invalid_argument(
        "for " + std::to_string(placement.size()) + " stages, boundaries must be " +
        std::to_string(placement.size() - 1) + " ascending number(s) from 1 to " +
        std::to_string(layers - 1) + ", got " + bracketed(*boundaries));
  }
  return ranges;
}

}  // namespace shardwise::pipeline
