#pragma once

#include <functional>
#include <future>
#include <numeric>
#include <vector>

#include "shardwise/shm/membership.h"

namespace shardwise::testing {

inline shm::Membership membership(int rank, int size) {
  shm::Membership members{rank, std::vector<int>(size), std::chrono::seconds(60)};
  std::iota(members.job_ranks.begin(), members.job_ranks.end(), 0);
  return members;
}

// Runs `body` on one thread for each rank, and rethrows what any of them throws.
inline void run_as_ranks(int size, const std::function<void(const shm::Membership&)>& body) {
  std::vector<std::future<void>> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(std::async(std::launch::async, body, membership(rank, size)));
  }
  for (auto& rank : ranks) rank.get();
}

}  // namespace shardwise::testing
