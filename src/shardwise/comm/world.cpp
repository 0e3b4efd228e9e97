#include "shardwise/comm/world.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "shardwise/comm/join.h"
#include "shardwise/comm/lifecycle.h"

namespace shardwise::comm {
namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int number_in(const char* name, int least, int most) {
  const std::string text = setting(name);
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  TORCH_CHECK_VALUE(error == std::errc() && *end == '\0' && least <= number && number <= most, name,
                    " must be a number from ", least, " to ", most, ", got '", text,
                    "'; start the program with torchrun --no-python");
  return number;
}

c10::intrusive_ptr<c10d::Store> launchers_store(int rank, int size, shm::Duration timeout) {
  c10d::TCPStoreOptions options;
  options.port = number_in("MASTER_PORT", 1, UINT16_MAX);
  options.isServer = rank == 0 && setting("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.numWorkers = size;
  options.timeout = timeout;
  TORCH_CHECK_VALUE(!setting("MASTER_ADDR").empty(), "MASTER_ADDR must name the host of rank 0");
  // The launcher's store outlives a restart of the ranks.
  return c10::make_intrusive<c10d::PrefixStore>(
      "shardwise/attempt" + setting("TORCHELASTIC_RESTART_COUNT"),
      c10::make_intrusive<c10d::TCPStore>(setting("MASTER_ADDR"), options));
}

}  // namespace

World::World(Options options) : options_(std::move(options)) {
  if (setting("WORLD_SIZE").empty()) {
    store_ = c10::make_intrusive<c10d::HashStore>();
    join(0, {0});
    return;
  }
  std::vector<int> ranks(number_in("WORLD_SIZE", 1, INT32_MAX));
  std::iota(ranks.begin(), ranks.end(), 0);
  const int rank = number_in("RANK", 0, ranks.back());
  store_ = launchers_store(rank, static_cast<int>(ranks.size()), options_.timeout);
  join(rank, ranks);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the callbacks' exceptions are forgiven.
World::~World() {
  for (const Group& one : groups_) {
    // An exception ends the program, so the calls in flight may never be met.
    if (std::uncaught_exceptions() > 0) one.backend()->abandon_calls();
  }
  lifecycle::release_world(groups_, [](const std::exception_ptr&) {
    TORCH_WARN("a release callback failed while the world was torn down");
  });
  for (const Group& one : groups_) one.backend()->shutdown();
}

Group World::new_group(const std::vector<int>& ranks) {
  const auto own = std::ranges::find(ranks, rank());
  TORCH_CHECK_VALUE(own != ranks.end() && ranks.front() >= 0 && ranks.back() < size() &&
                        std::ranges::adjacent_find(ranks, std::greater_equal()) == ranks.end(),
                    "rank ", rank(), " of ", size(), " cannot join a group of the ranks (",
                    c10::Join(", ", ranks), "); they must ascend and include it");
  return join(static_cast<int>(own - ranks.begin()), ranks);
}

Group World::join(int rank, const std::vector<int>& ranks) {
  const auto store = c10::make_intrusive<c10d::PrefixStore>(
      c10::str(c10::Join("_", ranks), "#", times_joined_[ranks]++), store_);
  return groups_.emplace_back(join_group(store, {rank, ranks, options_.timeout},
                                         options_.between_hosts,
                                         groups_.empty() ? nullptr : group().backend()));
}

}  // namespace shardwise::comm
