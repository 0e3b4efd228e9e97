#include "shardwise/shm/errors.h"

#include <atomic>

namespace shardwise {
namespace {

std::atomic<void (*)(const Failure&)> installed_thrower{nullptr};

}  // namespace

Failure Failure::of_ranks(std::vector<int> ranks, const std::string& cause) {
  std::string message = describe_ranks(ranks) + " failed: " + cause;
  return {std::move(message), Kind::kRankFailed, std::move(ranks)};
}

void raise(const Failure& failure) {
  if (auto* thrower = installed_thrower.load()) thrower(failure);
  if (failure.kind == Failure::Kind::kMismatch) throw CollectiveMismatchError(failure.message);
  if (failure.kind == Failure::Kind::kRankFailed) {
    throw RankFailedError(failure.message, failure.ranks);
  }
  throw Error(failure.message);
}

void set_thrower(void (*thrower)(const Failure&)) { installed_thrower = thrower; }

std::string describe_ranks(const std::vector<int>& ranks) {
  std::string text;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
    text += "rank " + std::to_string(ranks[i]);
  }
  return text;
}

}  // namespace shardwise
