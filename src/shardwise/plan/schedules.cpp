#include "shardwise/plan/schedules.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <stdexcept>
#include <string>
#include <utility>

namespace shardwise::pipeline {
namespace {

using enum Action::Kind;
using std::to_string;

// The first name of each family is the one that is printed.
constexpr auto kNames = std::to_array<std::pair<std::string_view, Family>>({
    {"gpipe", Family::kGPipe},
    {"1f1b", Family::kOneFOneB},
    {"interleaved", Family::kInterleaved},
    {"interleaved1f1b", Family::kInterleaved},
    {"zbv", Family::kZeroBubbleV},
    {"zerobubblev", Family::kZeroBubbleV},
    {"zbvzerobubble", Family::kZeroBubbleV},
});

// After `lead` forwards, one of each in turn.
Program alternate(const Program& forwards, const Program& backwards, std::size_t lead) {
  Program program;
  std::size_t next = 0;
  for (std::size_t done = 0; done < backwards.size(); ++done) {
    while (next < std::min(done + lead + 1, forwards.size())) program.push_back(forwards[next++]);
    program.push_back(backwards[done]);
  }
  return program;
}

Program one_stage(int rank, int microbatches, int lead) {
  Program forwards;
  Program backwards;
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    forwards.push_back({rank, kForward, microbatch});
    backwards.push_back({rank, kBackward, microbatch});
  }
  return alternate(forwards, backwards, lead);
}

// Microbatches go in rounds of at least `ranks`, each through all of the rank's stages.
Program interleaved(int rank, int ranks, int stages_on_rank, int microbatches) {
  const std::int64_t rounds = microbatches / ranks;
  const auto start_of = [&](int round) {
    return static_cast<int>(((std::int64_t{round} * microbatches) + rounds - 1) / rounds);
  };
  Program forwards;
  Program backwards;
  for (int round = 0; round < rounds; ++round) {
    for (int local_stage = 0; local_stage < stages_on_rank; ++local_stage) {
      for (int microbatch = start_of(round); microbatch < start_of(round + 1); ++microbatch) {
        forwards.push_back({(local_stage * ranks) + rank, kForward, microbatch});
        backwards.push_back(
            {((stages_on_rank - 1 - local_stage) * ranks) + rank, kBackward, microbatch});
      }
    }
  }
  return alternate(forwards, backwards,
                   ((stages_on_rank - 1) * start_of(1)) + (2 * (ranks - 1 - rank)));
}

// Qi, Wan, Amar and Lin (2024), "Pipeline parallelism with controllable memory". Microbatches go
// down the ranks and back up, and weight gradients fill the gaps.
Program zero_bubble_v(int rank, int ranks, int microbatches) {
  const int down = rank;
  const int up = (2 * ranks) - 1 - rank;
  using Pass = std::pair<int, Action::Kind>;
  Program program;
  std::array<std::array<int, 4>, 2> done{};
  // Passes that have no microbatch left are dropped.
  const auto repeat = [&](int times, std::initializer_list<Pass> passes) {
    for (int turn = 0; turn < times; ++turn) {
      for (const auto& [stage, kind] : passes) {
        int& next = done.at(stage == up ? 1 : 0).at(static_cast<std::size_t>(kind));
        if (next < microbatches) program.push_back({stage, kind, next++});
      }
    }
  };

  repeat((2 * (ranks - rank)) - 1, {{down, kForward}});
  repeat(rank, {{up, kForward}, {down, kForward}});
  repeat(ranks - rank, {{up, kForward}, {up, kInput}, {up, kWeight}});
  repeat(std::max(microbatches, (2 * ranks) - 1) - ranks, {{down, kForward},
                                                           {down, kInput},
                                                           {down, kWeight},
                                                           {up, kForward},
                                                           {up, kInput},
                                                           {up, kWeight}});
  repeat(rank, {{down, kInput}, {up, kInput}});
  repeat(ranks - rank, {{down, kInput}, {down, kWeight}});
  repeat(rank, {{up, kWeight}, {down, kWeight}});
  return program;
}

int count_stages_on_rank(Family family, std::optional<int> wanted) {
  const int usual = family == Family::kGPipe || family == Family::kOneFOneB ? 1 : 2;
  const int stages_on_rank = wanted.value_or(usual);
  if (family == Family::kInterleaved ? stages_on_rank < 2 : stages_on_rank != usual) {
    throw std::invalid_argument("the " + std::string(name_of(family)) + " schedule takes " +
                                to_string(usual) +
                                (family == Family::kInterleaved ? " or more" : "") +
                                " stage(s) on each rank, got " + to_string(stages_on_rank));
  }
  return stages_on_rank;
}

}  // namespace

Family family_named(std::string_view name) {
  std::string plain;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0) plain += static_cast<char>(std::tolower(letter));
  }
  for (const auto& [known, family] : kNames) {
    if (plain == known) return family;
  }
  throw std::invalid_argument("there is no schedule '" + std::string(name) +
                              "'; choose gpipe, 1f1b, interleaved or zbv");
}

std::string_view name_of(Family family) {
  return std::ranges::find(kNames, family, [](const auto& entry) { return entry.second; })->first;
}

std::vector<int> placement_of(Family family, int ranks, std::optional<int> stages_per_rank) {
  if (ranks < 1) throw std::invalid_argument("a pipeline needs a rank, got " + to_string(ranks));
  std::vector<int> holders(std::int64_t{ranks} * count_stages_on_rank(family, stages_per_rank));
  for (int stage = 0; stage < std::ssize(holders); ++stage) {
    const bool is_way_up = family == Family::kZeroBubbleV && stage >= ranks;
    holders[stage] = is_way_up ? (2 * ranks) - 1 - stage : stage % ranks;
  }
  return holders;
}

int fewest_microbatches(Family family, int ranks) { return family == Family::kGPipe ? 1 : ranks; }

Plan make_plan(Family family, int ranks, int microbatches, std::optional<int> stages_per_rank) {
  const int stages_on_rank =
      static_cast<int>(placement_of(family, ranks, stages_per_rank).size()) / ranks;
  if (const int fewest = fewest_microbatches(family, ranks); microbatches < fewest) {
    throw std::invalid_argument("the " + std::string(name_of(family)) + " schedule on " +
                                to_string(ranks) + " rank(s) needs " + to_string(fewest) +
                                " or more microbatches, got " + to_string(microbatches) +
                                (microbatches > 0 ? "; gpipe takes any number" : ""));
  }
  Plan plan;
  for (int rank = 0; rank < ranks; ++rank) {
    if (family == Family::kZeroBubbleV) {
      plan.ranks.push_back(zero_bubble_v(rank, ranks, microbatches));
    } else if (family == Family::kInterleaved) {
      plan.ranks.push_back(interleaved(rank, ranks, stages_on_rank, microbatches));
    } else {
      const int lead = family == Family::kGPipe ? microbatches : ranks - 1 - rank;
      plan.ranks.push_back(one_stage(rank, microbatches, lead));
    }
  }
  return plan;
}

}  // namespace shardwise::pipeline
