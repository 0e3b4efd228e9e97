#include "shardwise/plan/holdout.h"

#include <algorithm>
#include <numeric>

#include "shardwise/kernels/random.h"

namespace shardwise::packing {

std::vector<bool> held_out(std::span<const std::uint64_t> digests, std::size_t count,
                           std::uint64_t seed) {
  const auto digest_of = [&](std::size_t record) { return digests[record]; };
  std::vector<std::size_t> sorted(digests.size());
  std::iota(sorted.begin(), sorted.end(), 0);
  std::ranges::stable_sort(sorted, {}, digest_of);

  std::vector<bool> is_held_out(digests.size());
  std::size_t taken = 0;
  const auto take = [&](std::span<const std::size_t> copies) {
    if (taken + copies.size() == digests.size()) return;
    for (const std::size_t record : copies) is_held_out[record] = true;
    taken += copies.size();
  };
  // The draw goes by the records' places and not by their digests, so that models with different
  // tokenizers are evaluated on the same records.
  std::span<const std::size_t> fewest = sorted;
  for (std::size_t position = 0; position < digests.size() && taken < count; ++position) {
    const std::size_t record = kernels::shuffled(position, digests.size(), seed);
    const auto found = std::ranges::equal_range(sorted, digests[record], {}, digest_of);
    const std::span<const std::size_t> copies(found.begin(), found.end());
    if (copies.front() != record) continue;
    if (taken + copies.size() <= count) take(copies);
    if (copies.size() < fewest.size()) fewest = copies;
  }
  if (taken == 0) take(fewest);
  return is_held_out;
}

}  // namespace shardwise::packing
