#include "shardwise/plan/partition.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

namespace shardwise::pipeline {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// The first layer of each stage, and then the number of layers.
using Cuts = std::vector<int>;

// Returns the cuts with the least score, which `add(score, cost)` builds up stage by stage. `sums`
// has the cost of the layers before each.
std::pair<Cuts, double> best_cuts(std::span<const double> sums, int stages,
                                  const std::function<double(double, double)>& add) {
  const int layers = static_cast<int>(sums.size()) - 1;
  std::vector<double> scores(layers + 1, kNever);
  scores[0] = 0;
  std::vector starts(stages, std::vector<int>(layers + 1));
  for (int stage = 0; stage < stages; ++stage) {
    const std::vector<double> before = std::exchange(scores, std::vector(layers + 1, kNever));
    for (int stop = 1; stop <= layers; ++stop) {
      for (int start = 0; start < stop; ++start) {
        const double score = add(before[start], sums[stop] - sums[start]);
        if (score >= scores[stop]) continue;
        scores[stop] = score;
        starts[stage][stop] = start;
      }
    }
  }
  Cuts cuts(stages + 1, layers);
  for (int stage = stages - 1; stage >= 0; --stage) cuts[stage] = starts[stage][cuts[stage + 1]];
  return {cuts, scores[layers]};
}

// Lower is better: the busiest rank's load, and then the sum of the stages' squares.
std::pair<double, double> score_of(const Cuts& cuts, std::span<const double> sums,
                                   std::span<const int> placement) {
  std::vector<double> loads(std::ranges::max(placement) + 1);
  double squares = 0;
  for (std::size_t stage = 0; stage < placement.size(); ++stage) {
    if (cuts[stage] >= cuts[stage + 1]) return {kNever, kNever};
    const double cost = sums[cuts[stage + 1]] - sums[cuts[stage]];
    loads[placement[stage]] += cost;
    squares += cost * cost;
  }
  return {std::ranges::max(loads), squares};
}

// The best that shifting a run of cuts by one layer gives, which may be `cuts` itself.
Cuts improved(const Cuts& cuts, std::span<const double> sums, std::span<const int> placement) {
  Cuts best = cuts;
  auto best_score = score_of(cuts, sums, placement);
  for (const int shift : {-1, 1}) {
    for (std::size_t first = 1; first < placement.size(); ++first) {
      Cuts moved = cuts;
      for (std::size_t last = first; last < placement.size(); ++last) {
        moved[last] += shift;
        if (const auto score = score_of(moved, sums, placement); score < best_score) {
          best = moved;
          best_score = score;
        }
      }
    }
  }
  return best;
}

}  // namespace

std::vector<int> partition(std::span<const double> costs, std::span<const int> placement) {
  if (placement.empty() || placement.size() > costs.size()) {
    throw std::invalid_argument(std::to_string(costs.size()) + " layer(s) cannot make " +
                                std::to_string(placement.size()) + " stages");
  }
  std::vector<double> sums(costs.size() + 1);
  std::partial_sum(costs.begin(), costs.end(), sums.begin() + 1);
  const int stages = static_cast<int>(placement.size());

  const double limit =
      best_cuts(sums, stages, [](double most, double cost) { return std::max(most, cost); }).second;
  Cuts cuts = best_cuts(sums, stages, [&](double squares, double cost) {
                return cost > limit ? kNever : squares + (cost * cost);
              }).first;
  for (Cuts before; cuts != before;) before = std::exchange(cuts, improved(cuts, sums, placement));
  cuts.pop_back();
  return cuts;
}

}  // namespace shardwise::pipeline
