#pragma once

#include <cstddef>

#include "shardwise/plan/residency.h"

namespace shardwise::offload {

enum class Direction : std::uint8_t { kWrite, kRead };

// The bandwidth of all transfers so far.
class BandwidthMeter {
 public:
  void note(Direction direction, std::size_t bytes, double seconds) {
    Total& total = direction == Direction::kWrite ? written_ : read_;
    total.bytes += static_cast<double>(bytes);
    total.seconds += seconds;
  }

  plan::Bandwidth bandwidth() const {
    const plan::Bandwidth guess;
    return {written_.rate_or(guess.write), read_.rate_or(guess.read)};
  }

 private:
  struct Total {
    double bytes = 0;
    double seconds = 0;

    double rate_or(double guess) const { return bytes * seconds > 0 ? bytes / seconds : guess; }
  };

  Total written_;
  Total read_;
};

}  // namespace shardwise::offload
