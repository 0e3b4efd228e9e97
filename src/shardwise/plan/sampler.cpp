#include "shardwise/plan/sampler.h"

#include <algorithm>

namespace shardwise::packing {
namespace {

// The rows until the epoch or the run ends, whichever is sooner.
std::int64_t rest_of_epoch(std::int64_t taken, std::int64_t epoch_rows, std::int64_t total_rows) {
  return std::clamp<std::int64_t>(total_rows - taken, 0, epoch_rows - (taken % epoch_rows));
}

}  // namespace

std::vector<std::int64_t> Sampler::next_batch(std::int64_t taken) const {
  std::vector<std::int64_t> rows(
      total_rows ? std::min(batch_rows, rest_of_epoch(taken, mixture.epoch_rows(), *total_rows))
                 : batch_rows);
  for (std::int64_t& row : rows) row = mixture.row_at(taken++, seed);
  return rows;
}

std::int64_t Sampler::last_step(std::int64_t step, std::int64_t taken) const {
  if (!total_rows) return steps.value();
  if (taken > *total_rows) return step - 1;
  const std::int64_t epoch_rows = mixture.epoch_rows();
  const auto steps_for = [&](std::int64_t rows) { return (rows + batch_rows - 1) / batch_rows; };
  const std::int64_t first = rest_of_epoch(taken, epoch_rows, *total_rows);
  const std::int64_t later = *total_rows - taken - first;
  return step + steps_for(first) + (later / epoch_rows * steps_for(epoch_rows)) +
         steps_for(later % epoch_rows);
}

}  // namespace shardwise::packing
