#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace shardwise {

// The rate rises linearly to its peak, stays there, and falls towards `least` in the last steps.
struct RateSchedule {
  double peak = 0;
  double least = 0;
  std::int64_t warmup_steps = 0;
  std::int64_t decay_steps = 0;  // Decay never begins before warm-up has ended.
  bool is_cosine = false;        // Whether it falls along half a cosine, and not along a line.

  // Steps count from 1. Neither warm-up nor decay spends a step at zero. A resumed run depends on
  // getting the same bits.
  double at(std::int64_t step, std::int64_t steps) const {
    if (step <= warmup_steps) {
      return peak * static_cast<double>(step) / static_cast<double>(warmup_steps);
    }
    const std::int64_t start = std::max(warmup_steps, steps - decay_steps);
    if (step <= start) return peak;
    const double progress =
        static_cast<double>(step - 1 - start) / static_cast<double>(steps - start);
    const double left = is_cosine ? (1 + std::cos(std::numbers::pi * progress)) / 2 : 1 - progress;
    return least + ((peak - least) * left);
  }
};

}  // namespace shardwise
