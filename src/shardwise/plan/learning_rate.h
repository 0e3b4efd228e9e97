#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace shardwise {

// The rate rises linearly to its peak, and then stays there or decays along half a cosine.
struct RateSchedule {
  double peak = 0;
  std::int64_t warmup_steps = 0;
  bool decays = false;

  // Steps count from 1. Neither warm-up nor decay spends a step at zero. A resumed run depends on
  // getting the same bits.
  double at(std::int64_t step, std::int64_t steps) const {
    if (step <= warmup_steps) {
      return peak * static_cast<double>(step) / static_cast<double>(warmup_steps);
    }
    if (!decays) return peak;
    const double progress =
        static_cast<double>(step - 1 - warmup_steps) / static_cast<double>(steps - warmup_steps);
    return peak * (1 + std::cos(std::numbers::pi * progress)) / 2;
  }
};

}  // namespace shardwise
