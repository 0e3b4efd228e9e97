#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <latch>

#include <gtest/gtest.h>

#include "job.h"
#include "random_calls.h"
#include "shardwise/shm/cgroups.h"
#include "shardwise/shm/heap.h"
#include "shardwise/shm/memory_limit.h"
#include "shardwise/shm/segment.h"
#include "shardwise/shm/signals.h"

namespace shardwise::shm {
namespace {

using namespace std::chrono_literals;
using testing::Hosts;
using testing::run_as_threads;
using transport::Communicator;

constexpr kernels::Reduction kSum{kernels::DType::kInt32};

// The message of the `Error` that `call` must throw.
template <class Error, class Call>
std::string message_of(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, text)

class OnHosts : public ::testing::TestWithParam<Hosts> {};

INSTANTIATE_TEST_SUITE_P(Arrangements, OnHosts,
                         ::testing::Values(Hosts{0, 0}, Hosts{0, 0, 0}, Hosts(8), Hosts{0, 1},
                                           Hosts{0, 1, 0, 0}, Hosts{0, 1, 2, 1, 0, 1}));

TEST_P(OnHosts, RandomCallsOfRandomSizes) {
  for (const char* reads_directly : {"0", "1"}) {
    setenv("SHARDWISE_DIRECT_READS", reads_directly, /*replace=*/1);
    run_as_threads(GetParam(), [&](Communicator& group) {
      testing::RandomCalls calls(group, group.size() + *reads_directly);
      for (int call = 0; call < 400 / group.size(); ++call) calls.make_one();
    });
  }
}

TEST_P(OnHosts, ABufferOfManyPieces) {
  run_as_threads(GetParam(), [](Communicator& group) {
    std::vector<int> numbers((5 * kMiB) + 3, group.rank());
    numbers.back() = 1;
    group.all_reduce(as_writable_bytes(std::span(numbers)), kSum);
    EXPECT_EQ(numbers.back(), group.size());
    EXPECT_EQ(std::count(numbers.begin(), numbers.end() - 1, group.size() * (group.size() - 1) / 2),
              numbers.size() - 1);
  });
}

TEST_P(OnHosts, AnAllToAllMayOverwriteItsInput) {
  run_as_threads(GetParam(), [](Communicator& group) {
    constexpr std::size_t kPart = 50'000;
    std::vector<int> numbers(kPart * group.size(), group.rank());
    transport::Shares parts(group.size());
    parts.cut(as_writable_bytes(std::span(numbers)));
    group.all_to_all(parts.outputs, parts.inputs, kSum.dtype);
    for (int from = 0; from < group.size(); ++from) {
      EXPECT_EQ(std::ranges::count(std::span(numbers).subspan(from * kPart, kPart), from), kPart);
    }
  });
}

TEST_P(OnHosts, AllLearnOfASizeThatTwoDisagreeOn) {
  run_as_threads(GetParam(), [](Communicator& group) {
    std::array<int, 2> sent{};
    std::array<int, 2> received{};
    std::vector<Input> inputs(group.size());
    std::vector<Output> outputs(group.size());
    if (group.rank() == 0) inputs[1] = as_bytes(std::span(sent));
    if (group.rank() == 1) outputs[0] = as_writable_bytes(std::span(received).first(1));
    const std::string message =
        message_of<CollectiveMismatchError>([&] { group.all_to_all(outputs, inputs, kSum.dtype); });
    EXPECT_CONTAINS(message, "rank 0: all_to_all(int32) for sending [0, 2");
    EXPECT_CONTAINS(message, "and expecting [1, 0");
  });
}

TEST_P(OnHosts, ALongWaitIsReportedWithTheLastCallOfTheMissing) {
  ::testing::internal::CaptureStderr();
  const auto body = [&](Communicator& group) {
    group.barrier({.label = "step 1"});
    if (group.rank() == 1) std::this_thread::sleep_for(1s);
    group.barrier({.label = "step 2"});
  };
  run_as_threads(GetParam(), body, /*report_after=*/200ms);
  EXPECT_CONTAINS(::testing::internal::GetCapturedStderr(),
                  "s in barrier() for step 2; still missing: rank 1\n"
                  "  rank 1 last called barrier() for step 1\n");
}

TEST_P(OnHosts, ARankThatLeavesEndsTheWaitOfAll) {
  run_as_threads(GetParam(), [](Communicator& group) {
    group.barrier();
    if (group.rank() == 1) return;
    EXPECT_CONTAINS(message_of<RankFailedError>([&] { group.barrier(); }),
                    "rank 1 failed: left the process group");
  });
}

TEST(Communicator, OneRankIsAnOrdinaryCase) {
  run_as_threads({0}, [](Communicator& group) {
    testing::RandomCalls calls(group, 0);
    for (int call = 0; call < 100; ++call) calls.make_one();
  });
}

TEST(Communicator, LabelsTellEqualCallsApart) {
  run_as_threads(Hosts(3), [](Communicator& group) {
    const CallOptions options{.label = group.rank() == 1 ? "block 2" : "block 1"};
    EXPECT_CONTAINS(message_of<CollectiveMismatchError>([&] { group.barrier(options); }),
                    "rank 0 and rank 2: barrier() for block 1\n  rank 1: barrier() for block 2");
  });
}

TEST(Communicator, AWaitEndsAtTheTimeoutAndTheLateRankLearnsOfIt) {
  std::latch timed_out(1);
  run_as_threads(Hosts(2), [&](Communicator& group) {
    if (group.rank() == 1) {
      timed_out.wait();
      group.barrier();  // Rank 0 did come to this one.
    }
    EXPECT_CONTAINS(message_of<RankFailedError>([&] { group.barrier({.timeout = 100ms}); }),
                    group.rank() == 0 ? "rank 1 failed: did not arrive" : "rank 0 failed: gave up");
    if (group.rank() == 0) timed_out.count_down();
  });
}

// Gloo's send waits for the receiver, which may have frozen as soon as its own call returned.
TEST(Communicator, ACallDoesNotWaitForAStatusToArrive) {
  testing::Job job({0, 0, 1});
  std::latch returned(1);
  testing::run_as_ranks(job.size(), [&](const Membership& members) {
    // Rank 0 is the proxy of rank 2, so in a barrier rank 1 gets nothing from it but its status.
    const auto group = job.join(members, [&](int member) {
      if (members.rank == 2 && member == 1) returned.wait();
    });
    EXPECT_NO_THROW(group->barrier({.timeout = 10s}));
    if (members.rank == 2) returned.count_down();
    returned.wait();
  });
}

TEST(Communicator, ARequestBeyondTheMemoryRaisesOnAllAndTheGroupGoesOn) {
  run_as_threads(Hosts(3), [](Communicator& group) {
    EXPECT_CONTAINS(message_of<Error>([&] { group.allocate(kMiB * kMiB * kKiB); }),
                    "cannot have 1024.0 TiB of shared memory");
    const auto segment = group.allocate(3);
    segment->data()[group.rank()] = static_cast<std::byte>('a' + group.rank());
    group.barrier();
    EXPECT_EQ(std::string_view(segment->as<char>(), 3), "abc");
  });
}

TEST(LocalSockets, LetInOnlyThoseWhoKnowTheSecret) {
  std::promise<std::string> published;
  const auto invitation = published.get_future().share();
  auto first = std::async(std::launch::async, [&] {
    const LocalSockets sockets(testing::membership(0, 2), [&](const std::string& text) {
      published.set_value(text);
      return text;
    });
    return Segment::map(sockets.share_memory(1));
  });
  // Any process can list the socket's name, which is how the invitation starts.
  const LocalSockets stranger(testing::membership(1, 2), [&](const std::string& /*nothing*/) {
    std::string guess = invitation.get();
    guess.back() = '?';
    return guess;
  });
  EXPECT_THROW(stranger.receive(), RankFailedError);
  const LocalSockets member(testing::membership(1, 2),
                            [&](const std::string& /*nothing*/) { return invitation.get(); });
  EXPECT_EQ(Segment::map(member.receive())->id(), first.get()->id());
}

TEST(Signals, CarryWhatWasWrittenBefore) {
  struct Mailbox {
    std::int64_t full;
    std::int32_t emptied;
    std::array<int, 100> numbers;
  };
  run_as_threads(Hosts(3), [](Communicator& group) {
    const auto segment = group.allocate(sizeof(Mailbox) * 3);
    const int next = (group.rank() + 1) % 3;
    const int previous = (group.rank() + 2) % 3;
    auto* boxes = segment->as<Mailbox>();
    Mailbox& mine = boxes[group.rank()];
    for (int lap = 1; lap <= 200; ++lap) {
      wait(group.status_table(), mine.emptied, Comparison::kGe, lap - 1, 60s);
      boxes[next].numbers.fill(lap);
      signal<std::int64_t>(group.status_table(), next, boxes[next].full, lap, SignalOp::kSet);
      wait<std::int64_t>(group.status_table(), mine.full, Comparison::kEq, lap, 60s);
      ASSERT_EQ(std::ranges::count(mine.numbers, lap), 100);
      signal(group.status_table(), previous, boxes[previous].emptied, 1, SignalOp::kAdd);
    }
  });
}

TEST(Heap, GrowsAroundLiveBlocksAndDropsUnusedSegments) {
  Heap heap;
  const auto allocate = [&](std::size_t bytes) {
    if (auto block = heap.allocate(bytes)) return *block;
    const std::size_t region = heap.prepare_to_grow(bytes, 2);
    heap.grow(Segment::map(create_memory_file(2 * region)), region);
    return heap.allocate(bytes).value();
  };
  const Heap::Block small = allocate(10);
  const Heap::Block large = allocate(3 * kMiB);
  EXPECT_EQ(allocate(1).offset, small.offset + kCacheLine);
  EXPECT_EQ(heap.statistics().reserved_bytes, 4 * kMiB);
  heap.release(large);
  allocate(5 * kMiB);
  EXPECT_EQ(heap.statistics().reserved_bytes, 6 * kMiB);
  EXPECT_EQ(heap.statistics().allocated_bytes, (5 * kMiB) + 11);
  large.on(1).back() = std::byte{1};  // Still mapped.
}

TEST(Pages, SharesOfARangeTakeAllOfItAndNoMore) {
  for (const std::size_t offset : {std::size_t{0}, 5 * kPage, kHugePage}) {
    for (const std::size_t bytes : {kPage, kHugePage, (19 * kMiB) + kPage}) {
      const File file = create_memory_file(0);
      const FileRange range{file.get(), offset, bytes};
      for (const int share : {2, 0, 1}) commit_share(range, share, 3);
      struct stat facts{};
      fstat(file.get(), &facts);
      EXPECT_GE(facts.st_blocks * 512, bytes);
      EXPECT_EQ(facts.st_size, offset + bytes);

      const auto segment = Segment::map(range);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(segment->data()) % kHugePage, offset % kHugePage);
      segment->data()[bytes - 1] = std::byte{7};
      std::byte last{};
      EXPECT_EQ(read_at(file.get(), offset + bytes - 1, {&last, 1}), 1);
      EXPECT_EQ(last, std::byte{7});
    }
  }
}

TEST(Limits, AreTheLeastOfTheHostAndEachCgroupAround) {
  const auto root = std::filesystem::path(::testing::TempDir()) / std::to_string(getpid());
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable: 100 kB\n");
  EXPECT_EQ(available_memory(root).bytes, 100 * kKiB);
  EXPECT_EQ(total_memory(root), 900 * kKiB);

  write("proc/self/cgroup",
        "5:cpuset:/\n4:memory:/not/mounted\n3:cpu,cpuacct:/job\n0::/job/task\n");
  write("sys/fs/cgroup/job/task/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "5000\n");
  write("sys/fs/cgroup/job/memory.current", "4000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 3000\ninactive_file 600\nactive_file 400\n");
  EXPECT_EQ(available_memory(root).bytes, 2000);
  EXPECT_EQ(total_memory(root), 5000);

  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "300\n");
  EXPECT_EQ(available_memory(root).bytes, 700);
  EXPECT_EQ(total_memory(root), 1000);

  write("sys/fs/cgroup/job/task/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  EXPECT_EQ(cpu_quota(root), 2.5);
  write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "25000\n");
  write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "50000\n");
  EXPECT_EQ(cpu_quota(root), 0.5);
  std::filesystem::remove_all(root);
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
