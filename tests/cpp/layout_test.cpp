#include "shardwise/layout/layout.h"

#include <random>
#include <utility>

#include <gtest/gtest.h>

#include "shardwise/layout/redistribution.h"
#include "shardwise/layout/rule.h"

namespace shardwise {
namespace {

Layout layout_of(const std::vector<Placement>& placements, const Shape& shape) {
  return Layout::of(placements, shape, Shape(placements.size(), 2));
}

Shape indices_of(const Split& split, std::int64_t owner) {
  Shape indices;
  for (const Interval& interval : split.intervals_of(owner)) {
    for (std::int64_t i = interval.start; i < interval.stop; ++i) indices.push_back(i);
  }
  return indices;
}

Shape chunk_of(const Shape& indices, std::int64_t count, std::int64_t index) {
  const Interval range = chunk(std::ssize(indices), count, index);
  return {indices.begin() + range.start, indices.begin() + range.stop};
}

TEST(Split, CutsAsTorchChunkDoes) {
  EXPECT_EQ(to_string(Split(9).refined({.size = 2})), "0:5>0 5:9>1");
  EXPECT_EQ(to_string(Split(6).refined({.size = 4})), "0:2>0 2:4>1 4:6>2");
  EXPECT_EQ(to_string(Split(6).refined({.size = 2, .split_factor = 3})),
            "0:1>0 1:2>1 2:3>0 3:4>1 4:5>0 5:6>1");
}

TEST(Split, RefiningMatchesChunkingListsOfIndices) {
  std::mt19937 random(0);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int trial = 0; trial < 500; ++trial) {
    Split split(up_to(40) - 1);
    std::vector<Shape> expected{indices_of(split, 0)};
    for (int mesh_dim = 0; mesh_dim < 3; ++mesh_dim) {
      const Split::Axis axis{mesh_dim, up_to(4), up_to(3)};
      for (const Shape& held : std::exchange(expected, {})) {
        for (std::int64_t member = 0; member < axis.size; ++member) {
          Shape& mine = expected.emplace_back();
          for (std::int64_t part = 0; part < axis.split_factor; ++part) {
            const Shape more = chunk_of(chunk_of(held, axis.split_factor, part), axis.size, member);
            mine.insert(mine.end(), more.begin(), more.end());
          }
        }
      }
      ASSERT_EQ(split.refined(axis).coarsened(), split);
      split = split.refined(axis);
      for (std::int64_t owner = 0; owner < split.owner_count(); ++owner) {
        ASSERT_EQ(indices_of(split, owner), expected[owner]) << to_string(split);
        ASSERT_EQ(split.size_of(owner), std::ssize(expected[owner]));
      }
    }
  }
}

TEST(Split, TakesAnyBlocks) {
  const std::vector<Split::Block> zigzag{{2, 0}, {4, 1}, {6, 1}, {8, 0}};
  const Split split({{.size = 2}}, zigzag);
  EXPECT_EQ(to_string(split), "0:2>0 2:6>1 6:8>0");
  EXPECT_EQ(to_string(split.sliced({3, 7})), "0:3>1 3:4>0");
  EXPECT_EQ(split.stretched(3).shrunk(3), split);
  EXPECT_FALSE(split.shrunk(4));
  EXPECT_THROW(Split({{.size = 1}}, zigzag), std::invalid_argument);
}

TEST(Layout, IsInternedAndScalesToManyRanks) {
  const std::vector<Placement> placements{Shard{0}, Shard{-2}, Partial{}};
  const Layout layout = Layout::of(placements, {10'000, 3}, {32, 64, 2});
  EXPECT_EQ(layout.id(), Layout::of(placements, {10'000, 9}, {32, 64, 2}).id());
  EXPECT_EQ(layout.local_shape({10'000, 3}, Shape{31, 59, 1}), (Shape{2, 3}));
  EXPECT_EQ(layout_of({Replicate{}}, {3}), Layout());
  EXPECT_THROW(layout_of({Partial{}, Partial{Reduction::kMax}}, {3}), std::invalid_argument);
}

TEST(Redistribution, TouchesOnlyWhatDiffers) {
  const auto steps = [](const std::vector<Placement>& from, const std::vector<Placement>& to) {
    return to_string(redistribution::plan(layout_of(from, {5, 6}), layout_of(to, {5, 6})));
  };
  EXPECT_EQ(steps({Shard{0}, Partial{}}, {Shard{0}, Shard{1}}), "reduce(sum, mesh 1) keep(dim 1)");
  EXPECT_EQ(steps({Shard{0}, Shard{0}}, {Replicate{}, Partial{}}),
            "gather(dim 0, mesh 1) gather(dim 0, mesh 0) unreduce(sum, mesh 1)");
}

TEST(Rule, AContractedSplitLeavesAPartialSum) {
  const Rule rule = Rule::parse("mk,kn->mn");
  const std::vector<OperandInfo> inputs{{Layout(), {2, 5}},
                                        {layout_of({Shard{0}}, {5, 3}), {5, 3}}};
  const Propagation result = propagate(rule, inputs);
  EXPECT_EQ(to_string(rule), "mk,kn->mn");
  EXPECT_EQ(to_string(result.inputs[0]), "dim 1 over mesh 0 [0:3>0 3:5>1]");
  EXPECT_EQ(to_string(result.outputs[0]), "P(sum) over mesh 0");
}

TEST(Rule, TheLargerInputStaysUnlessTheOtherIsWritten) {
  const Rule rule = Rule::parse("mk,kn->mn");
  std::vector<OperandInfo> inputs{{layout_of({Shard{0}}, {2, 4}), {2, 4}},
                                  {layout_of({Shard{1}}, {4, 8}), {4, 8}}};
  EXPECT_EQ(propagate(rule, inputs).inputs, (std::vector{Layout(), inputs[1].layout}));
  inputs[0].is_written = true;
  EXPECT_EQ(propagate(rule, inputs).inputs, (std::vector{inputs[0].layout, Layout()}));
}

TEST(Rule, APartialPassesOnlyWhereTheOpIsLinear) {
  const Layout partial = layout_of({Partial{}}, {3});
  const std::vector<OperandInfo> inputs{{partial, {3}}, {Layout(), {3}}};
  Rule rule = Rule::parse("a,a->a");
  rule.linear = {{0}, {1}};
  EXPECT_EQ(propagate(rule, inputs).outputs[0], partial);
  rule.linear = {{0, 1}};
  EXPECT_EQ(propagate(rule, inputs).outputs[0], Layout());
}

}  // namespace
}  // namespace shardwise
