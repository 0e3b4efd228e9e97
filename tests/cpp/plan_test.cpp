#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include "shardwise/plan/ownership.h"

namespace shardwise::plan {
namespace {

constexpr std::int64_t kUnbounded = INT64_MAX;

Task whole_of(const Shape& shape, const std::vector<Placement>& placements, const Shape& mesh_shape,
              double cost = 1) {
  Task task{Layout::of(placements, shape, mesh_shape), shape, {}, cost};
  for (const std::int64_t size : shape) task.box.push_back({0, size});
  return task;
}

TEST(Ownership, EvensOutCostsAndBoundsBuckets) {
  std::vector<Task> tasks;
  for (const double cost : {1, 5, 2, 2}) tasks.push_back(whole_of({4, 4}, {Shard{0}}, {2}, cost));
  EXPECT_EQ(to_string(assign_owners(tasks, {2}, kUnbounded)), "1>0 2>1 3>1 0>1");
  EXPECT_EQ(to_string(assign_owners(tasks, {2}, 32)), "1>0 2>1 3>1 | 0>1");
}

TEST(Ownership, AnExpertStaysAmongItsHolders) {
  std::vector<Task> tasks(4, whole_of({4, 6, 6}, {Replicate{}, Shard{0}}, {2, 2}));
  for (int expert = 0; expert < 4; ++expert) tasks[expert].box[0] = {expert, expert + 1};
  const auto buckets = assign_owners(tasks, {2, 2}, kUnbounded);
  EXPECT_EQ(to_string(buckets), "0>0 2>1 1>2 3>3");
  EXPECT_FALSE(buckets[0].gathers);
  EXPECT_TRUE(buckets[0].scatters);
}

TEST(Ownership, ReplicasShareTheWorkOn4096Ranks) {
  const Shape mesh_shape{8, 64, 8};
  std::mt19937 random(0);
  std::vector<Task> tasks(20'000,
                          whole_of({512, 64}, {Replicate{}, Shard{0}, Shard{1}}, mesh_shape));
  for (Task& task : tasks) task.cost = std::uniform_real_distribution(1.0, 9.0)(random);
  const auto buckets = assign_owners(tasks, mesh_shape, std::int64_t{2} * 512 * 64 * 8);

  std::vector<double> costs(4096);
  std::vector<int> times_assigned(tasks.size());
  for (const Bucket& bucket : buckets) {
    for (const auto& [task, owner, offset] : bucket.assignments) {
      costs[owner] += tasks[task].cost;
      ++times_assigned[task];
      ASSERT_LE(offset, 512 * 64);
    }
  }
  EXPECT_EQ(std::ranges::count(times_assigned, 1), std::ssize(tasks));
  EXPECT_LT(std::ranges::max(costs), 1.05 * std::reduce(costs.begin(), costs.end()) / 4096);
  const TransferPlan transfers = plan_transfers(4095, buckets[0], tasks, mesh_shape);
  EXPECT_EQ(std::ranges::count(transfers.owned, true, &Piece::is_gathered), 2 * ((64 * 8) - 1));
}

// Also adds the volume that is gathered for each task to `gathered`.
void expect_both_ends_agree(const Bucket& bucket, std::span<const Task> tasks,
                            const Shape& mesh_shape, std::vector<std::int64_t>& gathered) {
  // By owner and holder, the boxes in the order in which they are packed.
  std::map<std::pair<int, int>, std::vector<Box>> at_holders;
  std::map<std::pair<int, int>, std::vector<Box>> at_owners;
  for (int rank = 0; rank < mesh_shape[0] * mesh_shape[1]; ++rank) {
    const auto [held, owned] = plan_transfers(rank, bucket, tasks, mesh_shape);
    for (const Piece& piece : owned) at_owners[{rank, piece.holder}].push_back(piece.in_box);
    for (const Piece& piece : held) {
      if (piece.is_gathered) gathered[piece.assignment.task] += volume_of(piece.in_box);
      if (piece.assignment.owner == rank) continue;
      at_holders[{piece.assignment.owner, rank}].push_back(piece.in_box);
      EXPECT_TRUE(bucket.scatters && (bucket.gathers || !piece.is_gathered));
    }
  }
  EXPECT_TRUE(at_holders == at_owners);
}

TEST(Ownership, HoldersAndOwnersAgreeOnPiecesThatFillEachBoxOnce) {
  std::mt19937 random(0);
  const auto below = [&](std::int64_t limit) {
    return static_cast<std::int64_t>(random() % limit);
  };
  const auto any_placement = [&] {
    return std::vector<Placement>{Replicate{}, Shard{below(2)},
                                  StridedShard{below(2), 2}}[below(3)];
  };
  for (int trial = 0; trial < 200; ++trial) {
    const Shape mesh_shape{1 + below(3), 1 + below(4)};
    std::vector<Task> tasks;
    for (int i = 0; i < 5; ++i) {
      Task task =
          whole_of({1 + below(9), 1 + below(9)}, {any_placement(), any_placement()}, mesh_shape);
      task.box[0].start = below(task.shape[0]);
      tasks.push_back(task);
    }
    std::vector<std::int64_t> gathered(tasks.size());
    for (const Bucket& bucket : assign_owners(tasks, mesh_shape, 1 + below(100))) {
      expect_both_ends_agree(bucket, tasks, mesh_shape, gathered);
    }
    for (std::size_t i = 0; i < tasks.size(); ++i) EXPECT_EQ(gathered[i], volume_of(tasks[i].box));
  }
}

}  // namespace
}  // namespace shardwise::plan
