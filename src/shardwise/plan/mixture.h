#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardwise::packing {

// An endless order of rows, in which each of several sources has a share that follows its weight.
//
// The sources take turns as evenly as their shares allow, and each goes through all its rows, in a
// new order each time, before it repeats one. An epoch ends once the slowest has done so.
class Mixture {
 public:
  // The sources' rows are numbered one source after another. Throws `std::invalid_argument` if the
  // weights are so uneven that an epoch would have billions of rows.
  Mixture(std::span<const std::int64_t> rows, std::span<const double> weights);

  std::int64_t epoch_rows() const { return epoch_rows_; }
  // Each source's share of the rows.
  std::vector<double> shares() const;
  // The row that comes after `position` others. A resumed run depends on getting the same.
  std::int64_t row_at(std::int64_t position, std::uint64_t seed) const;

 private:
  // How many of the first `count` rows come from each source.
  std::vector<std::int64_t> drawn_among(std::int64_t count) const;

  std::vector<std::int64_t> rows_;
  std::vector<std::int64_t> turns_;  // Each source has this many in a period of the order.
  std::int64_t epoch_rows_ = 0;
};

}  // namespace shardwise::packing
