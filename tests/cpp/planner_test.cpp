#include <random>

#include <gtest/gtest.h>

#include "shardwise/plan/footprint.h"
#include "shardwise/plan/search.h"
#include "shardwise/plan/step_time.h"

namespace shardwise::planner {
namespace {

constexpr double kMB = 1e6;
constexpr double kLength = 1000;
constexpr std::size_t kBlocks = 12;

// A block has 40 MB of weights. For a row it saves 100 MB, of which 20 are cheap, and it takes a
// second forward and two backward.
Workload twelve_blocks(std::int64_t rows) {
  using enum Operation::Pass;
  Trace trace{kLength,
              {{30 * kMB, 0, 6, Scaling::kWhole},
               {20 * kMB, 1, 5, Scaling::kWhole, true},
               {7 * kMB, 2, 3, Scaling::kWhole},
               {50 * kMB, 3, 5, Scaling::kSplit},
               {5 * kMB, 4, 5, Scaling::kWhole}},
              4};
  for (const auto pass : {kForward, kForward, kInput, kInput, kWeight, kWeight}) {
    trace.operations.push_back({Operation::Kind::kProduct, pass, Scaling::kSplit, 0.5e9});
  }
  const Weight weight{10e6, 40 * kMB, 40 * kMB, true, true};
  return {.kinds = {{{weight}, trace, trace, 2}},
          .blocks = std::vector<std::size_t>(kBlocks, 0),
          .width = 250,
          .data = {rows, kLength, kLength},
          .limits = {4, 1, true, true, true, true, std::vector<double>(kBlocks, 1)}};
}

Cluster host_of(std::int64_t ranks, double memory) {
  constexpr double kEndless = 1e30;
  const Speeds speeds{
      {1e9, 1e9, 1e9, kEndless, kEndless, kEndless, kEndless, kEndless}, {1e9, 0}, {1e7, 0}};
  return {.ranks_per_host = ranks, .memory = memory, .speeds = speeds, .nominal_speeds = speeds};
}

Memory memory_of(const Workload& workload, const Cluster& cluster, const Strategy& strategy) {
  const auto waiting =
      in_flight(strategy.schedule, strategy.pipeline, strategy.microbatches(workload.data));
  return peak_memory(workload, cluster, strategy, stages_of(workload, strategy), waiting);
}

std::vector<Estimate> best_of(const Workload& workload, const Cluster& cluster,
                              const Constraints& set = {}, std::size_t count = 1) {
  return search(workload, std::span(&cluster, 1), set, count);
}

TEST(Footprint, ScalesATraceToTheMicrobatchAndTheLayout) {
  const Workload workload = twelve_blocks(4);
  const auto of = [&](double rows, const Strategy& strategy) {
    return footprint_of(workload.kinds[0], {rows, kLength}, workload, host_of(2, 0), strategy);
  };
  EXPECT_DOUBLE_EQ(of(1, {}).kept.saved, 80 * kMB);
  EXPECT_DOUBLE_EQ(of(1, {}).kept.forward_peak, 100 * kMB);
  EXPECT_DOUBLE_EQ(of(3, {}).kept.saved, 240 * kMB);
  EXPECT_DOUBLE_EQ(of(3, {}).recomputed.saved, 3 * kMB);
  EXPECT_DOUBLE_EQ(of(1, {.tensor = 2}).kept.saved, 75 * kMB);
  EXPECT_DOUBLE_EQ(of(1, {.tensor = 2, .sequence = true}).kept.saved, 50 * kMB);
  EXPECT_DOUBLE_EQ(of(1, {.shard = 2}).unsharded, 0);
  EXPECT_DOUBLE_EQ(of(1, {.shard = 2, .pooled = false}).unsharded, 40 * kMB);
}

TEST(PeakMemory, HasAllGradientsBesideTheActivationsOnlyFromASecondMicrobatchOn) {
  const Memory once = memory_of(twelve_blocks(1), host_of(1, 0), {});
  const Memory twice = memory_of(twelve_blocks(2), host_of(1, 0), {});
  EXPECT_DOUBLE_EQ(once.weights, 480 * kMB);
  EXPECT_DOUBLE_EQ(once.optimizer, 960 * kMB);
  EXPECT_DOUBLE_EQ(once.gradients, 0);
  EXPECT_DOUBLE_EQ(twice.gradients, 480 * kMB);
  EXPECT_NEAR(twice.activations, kBlocks * 80 * kMB, 30 * kMB);
}

TEST(PeakMemory, ComesInWhicheverPhaseTakesMost) {
  Workload workload = twelve_blocks(1);
  const auto phase = [&] { return memory_of(workload, host_of(1, 0), {}).phase; };
  EXPECT_EQ(phase(), "a step");
  workload.data.longest = 2 * kLength;
  EXPECT_EQ(phase(), "the longest row");
  workload.data.longest_evaluated = 50 * kLength;
  EXPECT_EQ(phase(), "evaluation");
  workload.prologue.weights = {{.elements = 1e9, .stored_bytes = 2e9, .compute_bytes = 2e9}};
  EXPECT_EQ(phase(), "the export");
}

TEST(PeakMemory, IsThatOfAHostOnCpusAndOfTheFullestDeviceOtherwise) {
  const Workload workload = twelve_blocks(8);
  Cluster cluster = host_of(4, 0);
  const Strategy stages{.pipeline = 4};
  EXPECT_DOUBLE_EQ(memory_of(workload, cluster, stages).weights, 480 * kMB);
  cluster.hosts = cluster.ranks_per_host = 2;
  // The first two stages hold four and three microbatches of three blocks.
  EXPECT_NEAR(memory_of(workload, cluster, stages).activations, 7 * 240 * kMB, 60 * kMB);
  cluster.is_accelerator = true;
  EXPECT_NEAR(memory_of(workload, cluster, stages).activations, 4 * 300 * kMB, 30 * kMB);
}

TEST(StepTime, HasRecomputationAndAPipelinesBubble) {
  const Workload workload = twelve_blocks(40);
  const auto seconds = [&](const Strategy& strategy) {
    const Cluster cluster = host_of(strategy.pipeline, 0);
    return StepTime(workload, cluster, strategy, stages_of(workload, strategy)).seconds();
  };
  EXPECT_NEAR(seconds({}), 40 * 36, 1e-6);
  EXPECT_NEAR(seconds({.recompute = 4}), 40 * 38, 1e-6);
  EXPECT_NEAR(seconds({.pipeline = 4}), (40 + 3) * 9, 0.1);
  EXPECT_LT(seconds({.pipeline = 2, .schedule = pipeline::Family::kZeroBubbleV}),
            seconds({.pipeline = 2}));
}

TEST(Recomputation, TakesSoManyBlocksAndTheLastOneLast) {
  for (std::int64_t count = 0; count <= 7; ++count) {
    int taken = 0;
    for (std::size_t block = 0; block < 7; ++block) taken += is_recomputed(block, 7, count) ? 1 : 0;
    EXPECT_EQ(taken, count);
    EXPECT_EQ(is_recomputed(6, 7, count), count == 7);
  }
}

TEST(Search, RecomputesAsFewBlocksAsItTakes) {
  const Workload workload = twelve_blocks(2);
  for (std::int64_t blocks = 0; std::cmp_less(blocks, kBlocks); ++blocks) {
    const double peak = memory_of(workload, host_of(1, 0), {.recompute = blocks}).total();
    const Cluster cluster = host_of(1, ((1 + kMemoryMargin) * peak) + 1);
    const Estimate found = best_of(workload, cluster, {.micro_batch = 1}).at(0);
    EXPECT_TRUE(found.fits);
    EXPECT_EQ(found.strategy.recompute, blocks);
  }
}

TEST(Search, OffloadsOnlyIfItMayAndNothingElseFits) {
  Workload workload = twelve_blocks(2);
  workload.limits.allows_recomputation = false;
  const Cluster tight = host_of(1, 2500 * kMB);
  EXPECT_FALSE(best_of(workload, tight).at(0).fits);
  const Estimate offloading = best_of(workload, tight, {.may_offload = true}).at(0);
  EXPECT_TRUE(offloading.fits);
  EXPECT_GE(offloading.strategy.activation_budget, 100 * kMB);
  const Estimate roomy = best_of(workload, host_of(1, 1e12), {.may_offload = true}).at(0);
  EXPECT_EQ(roomy.strategy.activation_budget, std::nullopt);
}

TEST(Search, ChoosesTheMicrobatchWithoutTheMeasuredRates) {
  const Workload workload = twelve_blocks(8);
  Cluster cluster = host_of(1, 1e12);
  cluster.speeds.rates.operators = 1;
  EXPECT_EQ(best_of(workload, cluster).at(0).strategy.micro_batch, 1);
  cluster.nominal_speeds = cluster.speeds;
  EXPECT_EQ(best_of(workload, cluster).at(0).strategy.micro_batch, 8);
}

TEST(Search, KeepsWhatIsSetAndPrunesNothingThatIsBetter) {
  std::mt19937 random(0);
  const auto draw = [&](int count) { return 1 + static_cast<std::int64_t>(random() % count); };
  for (int trial = 0; trial < 60; ++trial) {
    const Workload workload = twelve_blocks(draw(24));
    Cluster cluster = host_of(draw(4), static_cast<double>(draw(12)) * 500 * kMB);
    cluster.hosts = draw(3);
    cluster.is_accelerator = draw(2) == 1;
    Constraints set;
    if (draw(3) == 1) set.tensor = 1;
    if (draw(3) == 1) set.recompute = 5;
    const auto all = best_of(workload, cluster, set, 1000);
    const Estimate best = best_of(workload, cluster, set).at(0);
    EXPECT_EQ(best.step_seconds, all.at(0).step_seconds);
    for (const Estimate& one : all) {
      const Strategy& found = one.strategy;
      EXPECT_EQ(found.pipeline * found.batches() * found.context * found.tensor, cluster.ranks());
      EXPECT_EQ(found.tensor, set.tensor.value_or(found.tensor));
      EXPECT_EQ(found.recompute, set.recompute.value_or(found.recompute));
      EXPECT_EQ(one.fits, (1 + kMemoryMargin) * one.memory.total() <= cluster.memory);
      EXPECT_TRUE(!one.fits || (best.fits && best.step_seconds <= 1.021 * one.step_seconds));
    }
  }
  EXPECT_TRUE(best_of(twelve_blocks(8), host_of(4, 1e12), {.tensor = 3}).empty());
}

}  // namespace
}  // namespace shardwise::planner
