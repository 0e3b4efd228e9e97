#include <algorithm>
#include <latch>
#include <random>

#include <gtest/gtest.h>

#include "shardwise/shm/communicator.h"
#include "shardwise/shm/free_list.h"
#include "threads.h"

namespace shardwise::shm {
namespace {

using Numbers = std::vector<std::int32_t>;
constexpr kernels::Reduction kSum{.dtype = kernels::DType::kInt32};

void with_communicators(int size, const std::function<void(Communicator&)>& body) {
  std::promise<std::string> invitation;
  const auto received = invitation.get_future().share();
  testing::run_as_ranks(size, [&](const Membership& members) {
    Communicator communicator(members, [&](const std::string& text) {
      if (members.rank == 0) invitation.set_value(text);
      return received.get();
    });
    body(communicator);
  });
}

Numbers multiples(int factor, std::size_t count) {
  Numbers numbers(count);
  for (std::size_t i = 0; i < count; ++i) numbers[i] = factor * static_cast<int>(i + 1);
  return numbers;
}

Output elements(Numbers& numbers) {
  return {reinterpret_cast<std::byte*>(numbers.data()), numbers.size()};
}

// Rank r contributes the multiples of r + 1.
void check_random_call(Communicator& group, std::mt19937& random) {
  const auto draw_count = [&] { return random() % (std::size_t{1} << (random() % 19)); };
  const int total = group.size() * (group.size() + 1) / 2;
  std::vector<Numbers> parts;
  parts.reserve(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    parts.push_back(multiples(group.rank() + 1, draw_count()));
  }
  Numbers mine = parts[group.rank()];

  switch (random() % 4) {
    case 0:
      group.all_reduce(elements(parts[0]), kSum);
      ASSERT_EQ(parts[0], multiples(total, parts[0].size()));
      break;
    case 1: {
      const int root = static_cast<int>(random() % group.size());
      group.broadcast(elements(parts[0]), kSum.dtype, root);
      ASSERT_EQ(parts[0], multiples(root + 1, parts[0].size()));
      break;
    }
    case 2: {
      std::vector<Output> outputs(parts.size());
      std::ranges::transform(parts, outputs.begin(), elements);
      group.all_gather(outputs, elements(mine).data, kSum.dtype);
      for (int rank = 0; rank < group.size(); ++rank) {
        ASSERT_EQ(parts[rank], multiples(rank + 1, parts[rank].size()));
      }
      break;
    }
    default: {
      std::vector<Input> inputs;
      inputs.reserve(parts.size());
      for (Numbers& part : parts) inputs.push_back({elements(part).data, part.size()});
      group.reduce_scatter(elements(mine).data, inputs, kSum);
      ASSERT_EQ(mine, multiples(total, mine.size()));
    }
  }
}

TEST(Communicator, RandomCallsOfRandomSizes) {
  for (const int size : {1, 2, 3, 8}) {
    with_communicators(size, [](Communicator& group) {
      std::mt19937 random(group.size());
      for (int call = 0; call < 150; ++call) check_random_call(group, random);
    });
  }
}

TEST(Communicator, AllocatesMemoryThatAllSee) {
  with_communicators(3, [](Communicator& group) {
    const auto segment = group.allocate(3);
    segment->data()[group.rank()] = static_cast<std::byte>('a' + group.rank());
    group.barrier();
    EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(segment->data()), 3), "abc");
  });
}

TEST(Communicator, LabelsTellEqualCallsApart) {
  with_communicators(3, [](Communicator& group) {
    try {
      group.barrier({.label = group.rank() == 1 ? "block 2" : "block 1"});
      ADD_FAILURE() << "the calls passed for the same";
    } catch (const CollectiveMismatchError& error) {
      EXPECT_NE(std::string_view(error.what())
                    .find("rank 0 and rank 2: barrier() for block 1\n"
                          "  rank 1: barrier() for block 2"),
                std::string_view::npos);
    }
  });
}

TEST(Communicator, AWaitEndsAtTheTimeoutAndTheLateRankLearnsOfIt) {
  std::latch timed_out(1);
  with_communicators(2, [&](Communicator& group) {
    try {
      if (group.rank() == 1) {
        timed_out.wait();
        group.barrier();  // Rank 0 did come to this one.
      }
      group.barrier({.timeout = std::chrono::milliseconds(100)});
      ADD_FAILURE() << "the barrier passed";
    } catch (const RankFailedError& error) {
      EXPECT_EQ(error.ranks(), std::vector{1 - group.rank()});
    }
    if (group.rank() == 0) timed_out.count_down();
  });
}

TEST(FreeList, MergesNeighboursAndPicksTheBestFit) {
  FreeList list;
  list.give(0, 10);
  list.give(20, 4);
  EXPECT_EQ(list.take(3), 20);
  EXPECT_FALSE(list.take(11));
  list.give(10, 13);
  EXPECT_EQ(list.free_before(24), 24);
  EXPECT_EQ(list.take(24), 0);
  EXPECT_FALSE(list.take(1));
}

}  // namespace
}  // namespace shardwise::shm
