#pragma once

#include <map>
#include <vector>

#include "shardwise/comm/group.h"

namespace shardwise::comm {

// The process groups of a C++ program, on the shardwise backend. A Python program has
// torch.distributed for this.
class World {
 public:
  struct Options {
    shm::Duration timeout = shm::Membership().timeout;
    BackendFactory between_hosts{};  // Without it, ranks on several hosts are refused.
  };

  // Joins the ranks that torchrun has started, or else is the only one. Collective.
  World() : World(Options()) {}
  explicit World(Options options);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  // Leaves all groups.
  ~World();

  int rank() const { return group().rank(); }
  int size() const { return group().size(); }
  Group group() const { return groups_.front(); }

  // Collective among `ranks` alone, which ascend and include this one.
  Group new_group(const std::vector<int>& ranks);

 private:
  Group join(int rank, const std::vector<int>& ranks);

  Options options_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::vector<Group> groups_;
  std::map<std::vector<int>, int> times_joined_;
};

}  // namespace shardwise::comm
