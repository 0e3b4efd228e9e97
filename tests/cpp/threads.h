#pragma once

#include <functional>
#include <future>
#include <numeric>
#include <vector>

#include "shardwise/shm/links.h"

namespace shardwise::testing {

// Runs `body` on one thread for each rank, and rethrows what any of them throws.
inline void run_as_ranks(int size, const std::function<void(const shm::Membership&)>& body) {
  std::vector<int> job_ranks(size);
  std::iota(job_ranks.begin(), job_ranks.end(), 0);
  std::vector<std::future<void>> ranks;
  ranks.reserve(size);
  for (const int rank : job_ranks) {
    ranks.push_back(std::async(std::launch::async, body,
                               shm::Membership{rank, job_ranks, std::chrono::seconds(60)}));
  }
  for (auto& rank : ranks) rank.get();
}

}  // namespace shardwise::testing
