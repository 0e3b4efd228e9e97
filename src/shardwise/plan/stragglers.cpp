#include "shardwise/plan/stragglers.h"

#include <algorithm>
#include <cstddef>

namespace shardwise::plan {
namespace {

constexpr double kLeastSlowdown = 1.2;
constexpr int kLeastSlowSteps = 8;
// Steps of a few milliseconds are too noisy to judge, until their delays add up.
constexpr double kLeastDelaySeconds = 0.5;

// The lower of two middles, so that of two ranks the faster sets the standard.
double lower_median(std::vector<double> values) {
  const auto middle = values.begin() + ((std::ssize(values) - 1) / 2);
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

std::optional<Straggler> StragglerDetector::observe(const std::vector<double>& seconds,
                                                    const std::vector<double>& tokens) {
  streaks_.resize(seconds.size());
  const double usual_seconds = lower_median(seconds);
  const double usual_tokens = std::max(lower_median(tokens), 1.0);
  std::optional<Straggler> slowest;
  for (std::size_t rank = 0; rank < seconds.size(); ++rank) {
    Streak& streak = streaks_[rank];
    const double expected = usual_seconds * std::max(tokens[rank] / usual_tokens, 1.0);
    if (seconds[rank] > kLeastSlowdown * expected) {
      streak = {streak.steps + 1, false, streak.seconds + seconds[rank],
                streak.expected_seconds + expected};
    } else if (streak.has_kept_up) {
      streak = {};
    } else {
      streak.has_kept_up = true;
    }
    const double delay = streak.seconds - streak.expected_seconds;
    if (streak.steps < kLeastSlowSteps || delay < kLeastDelaySeconds) continue;
    const double slowdown = streak.seconds / streak.expected_seconds;
    if (!slowest || slowdown > slowest->slowdown) {
      slowest = {static_cast<int>(rank), slowdown, streak.steps};
    }
  }
  return slowest;
}

}  // namespace shardwise::plan
