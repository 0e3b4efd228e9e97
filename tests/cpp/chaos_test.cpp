// Ranks as processes, of which one is killed at a random moment, usually in the middle of a call.

#include <sys/wait.h>

#include <csignal>
#include <iostream>

#include <gtest/gtest.h>

#include "job.h"
#include "random_calls.h"

namespace shardwise::testing {
namespace {

enum Outcome : std::uint8_t { kNamedTheVictim, kOtherwise };

Outcome call_until_failure(Job& job, int rank, unsigned seed, int victim, int ready) {
  const auto group = job.join(membership(rank, job.size()));
  RandomCalls calls(*group, seed);
  try {
    calls.make_one();
    group->barrier();
    if (rank == victim && write(ready, "!", 1) != 1) return kOtherwise;
    while (true) calls.make_one();
  } catch (const RankFailedError& error) {
    group->close();
    if (error.ranks() == std::vector{victim}) return kNamedTheVictim;
    std::cerr << "rank " << rank << ": " << error.what() << "\n";
  } catch (const std::exception& error) {
    std::cerr << "rank " << rank << ": " << error.what() << "\n";
  }
  return kOtherwise;
}

Hosts draw_hosts(std::mt19937& random) {
  Hosts hosts(2 + (random() % 7));
  if (random() % 2 == 0) return hosts;
  int count = 1;
  for (int& host : std::span(hosts).subspan(1)) {
    host = static_cast<int>(random() % std::min(count + 1, 3));
    count = std::max(count, host + 1);
  }
  return hosts;
}

class Chaos : public ::testing::TestWithParam<unsigned> {};

TEST_P(Chaos, ResultsAreRightUntilAKillAndThenEverySurvivorNamesTheVictim) {
  std::mt19937 random(GetParam());
  const Hosts hosts = draw_hosts(random);
  const int victim = static_cast<int>(random() % hosts.size());
  const bool reads_directly = random() % 3 != 0;
  SCOPED_TRACE("hosts " + ::testing::PrintToString(hosts) + ", victim " + std::to_string(victim));

  Job job(hosts);
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const shm::File ready(ends[0]);
  std::vector<pid_t> ranks;
  for (int rank = 0; rank < job.size(); ++rank) {
    ranks.push_back(fork());
    if (ranks.back() != 0) continue;
    alarm(100);
    job.keep_only(rank);
    setenv("SHARDWISE_DIRECT_READS", reads_directly ? "1" : "0", /*replace=*/1);
    _exit(call_until_failure(job, rank, GetParam(), victim, ends[1]));
  }
  job.keep_only(-1);
  close(ends[1]);

  char sign = 0;
  EXPECT_EQ(read(ready.get(), &sign, 1), 1);
  std::this_thread::sleep_for(std::chrono::microseconds(random() % 300'000));
  kill(ranks[victim], SIGKILL);
  for (int rank = 0; rank < job.size(); ++rank) {
    int status = 0;
    waitpid(ranks[rank], &status, 0);
    EXPECT_EQ(status, rank == victim ? SIGKILL : 0) << "rank " << rank;
  }
}

unsigned seeds() {
  const char* setting = std::getenv("CHAOS_SEEDS");
  return setting == nullptr ? 24 : std::stoul(setting);
}

INSTANTIATE_TEST_SUITE_P(Seeds, Chaos, ::testing::Range(0U, seeds()));

}  // namespace
}  // namespace shardwise::testing
