#include "shardwise/plan/mixture.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include "shardwise/kernels/random.h"
#include "shardwise/plan/holdout.h"

namespace shardwise::packing {
namespace {

TEST(Mixture, OneSourceIsShuffled) {
  const Mixture mixture(std::array<std::int64_t, 1>{10}, std::array{0.3});
  EXPECT_EQ(mixture.epoch_rows(), 10);
  for (std::int64_t position = 0; position < 35; ++position) {
    EXPECT_EQ(mixture.row_at(position, 7), kernels::shuffled(position, 10, 7));
  }
}

TEST(Mixture, KeepsItsSharesAtEveryPointAndRepeatsNoRowEarly) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::int64_t> rows(2 + (random() % 4));
    std::vector<double> weights(rows.size());
    std::ranges::generate(rows, [&] { return 1 + (random() % 40); });
    std::ranges::generate(weights, [&] { return static_cast<double>(1 + (random() % 30)) / 7; });
    const Mixture mixture(rows, weights);
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);

    std::vector<std::size_t> source_of;
    for (std::size_t i = 0; i < rows.size(); ++i) source_of.insert(source_of.end(), rows[i], i);
    std::vector<std::int64_t> times_seen(source_of.size());
    std::vector<std::int64_t> drawn(rows.size());
    for (std::int64_t position = 0; position < 3 * mixture.epoch_rows(); ++position) {
      const std::int64_t row = mixture.row_at(position, seed);
      const std::size_t source = source_of.at(row);
      ASSERT_EQ(times_seen[row]++, drawn[source]++ / rows[source]);
      const double due = static_cast<double>(position + 1) * weights[source] / total;
      ASSERT_NEAR(drawn[source], due, rows.size());
      if (position + 1 == mixture.epoch_rows()) {
        EXPECT_EQ(std::ranges::min(times_seen), 1);
      }
    }
  }
}

TEST(Mixture, SmallSourcesGetTheirExactShares) {
  const Mixture mixture(std::array<std::int64_t, 2>{4, 1}, std::array{3.0, 1.0});
  int of_second = 0;
  for (int position = 0; position < 400; ++position) {
    if (mixture.row_at(position, 0) == 4) ++of_second;
  }
  EXPECT_EQ(of_second, 100);
}

TEST(Mixture, RefusesAnEpochThatWouldNeverEnd) {
  EXPECT_THROW(Mixture(std::array<std::int64_t, 2>{5, 5}, std::array{1e-300, 1e300}),
               std::invalid_argument);
}

TEST(HeldOut, KeepsCopiesTogetherAndComesCloseToTheCount) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::uint64_t> digests(200);
    std::ranges::generate(digests, [&] { return random() % 300; });
    const std::vector<bool> is_held_out = held_out(digests, 21, seed);
    EXPECT_EQ(std::ranges::count(is_held_out, true), 21);
    std::map<std::uint64_t, bool> sides;
    for (std::size_t i = 0; i < digests.size(); ++i) {
      EXPECT_EQ(sides.emplace(digests[i], is_held_out[i]).first->second, is_held_out[i]);
    }
  }
}

TEST(HeldOut, TakesTheFewestCopiesIfNoneFitAndNeverAll) {
  using Digests = std::vector<std::uint64_t>;
  EXPECT_EQ(held_out(Digests{4, 9, 4, 9, 4}, 1, 0),
            (std::vector<bool>{false, true, false, true, false}));
  EXPECT_EQ(held_out(Digests{4, 4, 4}, 1, 0), std::vector<bool>(3));
  EXPECT_TRUE(held_out({}, 0, 0).empty());
}

}  // namespace
}  // namespace shardwise::packing
