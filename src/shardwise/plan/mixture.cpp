#include "shardwise/plan/mixture.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <stdexcept>

#include "shardwise/kernels/random.h"

namespace shardwise::packing {
namespace {

// The turns repeat after this many rows. It is large so that the shares of small sources are exact
// too, and small enough that the product of two such numbers fits.
constexpr std::int64_t kPeriod = 0x8000'0000;

}  // namespace

Mixture::Mixture(std::span<const std::int64_t> rows, std::span<const double> weights)
    : rows_(rows.begin(), rows.end()) {
  if (rows.empty() || rows.size() != weights.size() || std::ranges::min(rows) < 1 ||
      std::ranges::min(weights) <= 0) {
    throw std::invalid_argument("each source needs rows and a positive weight");
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (!std::isfinite(total)) throw std::invalid_argument("their sum is not finite");
  double so_far = 0;
  double longest = 0;
  std::int64_t given = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    so_far += weights[i];
    longest = std::max(longest, static_cast<double>(rows[i]) * (total / weights[i]));
    given += turns_.emplace_back(std::llround(so_far / total * kPeriod) - given);
  }
  if (rows.size() > 1 && (longest > kPeriod || std::ranges::min(turns_) < 1)) {
    throw std::invalid_argument("an epoch would have more than 2,147,483,648 rows");
  }
  // Rounding may put a source's last row a little later than its share says.
  epoch_rows_ = std::llround(longest);
  while (!std::ranges::equal(drawn_among(epoch_rows_), rows_, std::greater_equal{})) ++epoch_rows_;
}

std::vector<double> Mixture::shares() const {
  std::vector<double> shares(turns_.size());
  std::ranges::transform(turns_, shares.begin(),
                         [](std::int64_t turns) { return static_cast<double>(turns) / kPeriod; });
  return shares;
}

std::int64_t Mixture::row_at(std::int64_t position, std::uint64_t seed) const {
  const std::vector<std::int64_t> before = drawn_among(position);
  const std::vector<std::int64_t> after = drawn_among(position + 1);
  const auto source = std::ranges::mismatch(before, after).in1 - before.begin();
  const std::int64_t first = std::accumulate(rows_.begin(), rows_.begin() + source, std::int64_t{});
  return first +
         static_cast<std::int64_t>(kernels::shuffled(before[source], rows_[source], seed + source));
}

// The first source's turns are spread over a period as the pixels of a line are, the second's over
// the places that are left, and so on.
std::vector<std::int64_t> Mixture::drawn_among(std::int64_t count) const {
  std::vector<std::int64_t> drawn;
  drawn.reserve(turns_.size());
  std::int64_t left = count % kPeriod;
  std::int64_t places = kPeriod;
  for (const std::int64_t turns : turns_) {
    const std::int64_t own = ((left * turns) + (places / 2)) / places;
    drawn.push_back((count / kPeriod * turns) + own);
    left -= own;
    places -= turns;
  }
  return drawn;
}

}  // namespace shardwise::packing
