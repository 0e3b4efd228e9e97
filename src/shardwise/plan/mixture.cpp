#include "shardwise/plan/mixture.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "shardwise/kernels/random.h"

namespace shardwise::packing {
namespace {

// With no more than this, the product of a position in an epoch and a source's draws fits.
constexpr double kMostMixedRows = 0x1p31;

// How many of the first `count` places go to a source that has `draws` of all `places`.
std::int64_t drawn_among(std::int64_t count, std::int64_t draws, std::int64_t places) {
  return ((count * draws) + (places / 2)) / places;
}

}  // namespace

Mixture::Mixture(std::span<const std::int64_t> rows, std::span<const double> weights)
    : rows_(rows.begin(), rows.end()) {
  if (rows.empty() || rows.size() != weights.size() || std::ranges::min(rows) < 1 ||
      std::ranges::min(weights) <= 0) {
    throw std::invalid_argument("each source needs rows and a positive weight");
  }
  double rows_per_weight = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    rows_per_weight = std::max(rows_per_weight, static_cast<double>(rows[i]) / weights[i]);
  }
  for (const double weight : weights) {
    const double draws = std::round(rows_per_weight * weight);
    if (rows.size() > 1 && static_cast<double>(epoch_rows_) + draws > kMostMixedRows) {
      throw std::invalid_argument("an epoch would have more than 2,147,483,648 rows");
    }
    epoch_rows_ += draws_.emplace_back(static_cast<std::int64_t>(draws));
  }
}

// The first source's draws are spread over the epoch as the pixels of a line are, the second's over
// the places that are left, and so on.
std::int64_t Mixture::row_at(std::int64_t position, std::uint64_t seed) const {
  std::int64_t place = position % epoch_rows_;
  std::int64_t places = epoch_rows_;
  std::int64_t first_row = 0;
  std::size_t source = 0;
  for (; source + 1 < rows_.size(); ++source) {
    const std::int64_t before = drawn_among(place, draws_[source], places);
    if (drawn_among(place + 1, draws_[source], places) > before) {
      place = before;
      break;
    }
    place -= before;
    places -= draws_[source];
    first_row += rows_[source];
  }
  const std::int64_t draw = (position / epoch_rows_ * draws_[source]) + place;
  return first_row +
         static_cast<std::int64_t>(kernels::shuffled(draw, rows_[source], seed + source));
}

}  // namespace shardwise::packing
