#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardwise/plan/mixture.h"

namespace shardwise::packing {

// Cuts an endless sequence of epochs into the batches of a run.
//
// In a run of so many steps, every batch is full. In a run that ends after so many rows, each epoch
// ends with a smaller batch, so that no row is seen more often than another.
struct Sampler {
  Mixture mixture;
  std::int64_t batch_rows = 1;
  std::uint64_t seed = 0;  // It chooses the order of each epoch.
  // A run has one of these two limits.
  std::optional<std::int64_t> steps{};
  std::optional<std::int64_t> total_rows{};

  // The rows of the batch that follows the first `taken` rows.
  std::vector<std::int64_t> next_batch(std::int64_t taken) const;
  // The last step of a run that has taken `taken` rows in its first `step` steps. It is less than
  // `step` if the run has gone past its end.
  std::int64_t last_step(std::int64_t step, std::int64_t taken) const;
};

}  // namespace shardwise::packing
