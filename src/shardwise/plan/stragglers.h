#pragma once

#include <optional>
#include <vector>

namespace shardwise::plan {

struct Straggler {
  int rank = 0;
  double slowdown = 1;  // This is its time over that of a typical rank.
  int steps = 0;        // It has been slower in this many.
};

// Finds a rank that is steadily slower than the others. One slow step is no sign of that, and
// neither is a larger share of the batch.
class StragglerDetector {
 public:
  // Takes each rank's seconds of work in a step, without its waits, and the tokens that it had.
  // Returns the slowest straggler, if there is one now.
  std::optional<Straggler> observe(const std::vector<double>& seconds,
                                   const std::vector<double>& tokens);

 private:
  // A streak ends with two steps in a row in which the rank has kept up.
  struct Streak {
    int steps = 0;
    bool has_kept_up = false;
    double seconds = 0;
    double expected_seconds = 0;
  };

  std::vector<Streak> streaks_;
};

}  // namespace shardwise::plan
