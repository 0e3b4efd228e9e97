#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "shardwise/shm/file.h"

namespace shardwise::shm {

using Clock = std::chrono::steady_clock;

struct Membership {
  int rank = 0;
  std::vector<int> job_ranks;  // Each member's rank in the whole job, which messages use.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  int ranks_on_host = 0;  // In all groups together, if known: they compete for the cores.

  int size() const { return static_cast<int>(job_ranks.size()); }
};

// Carries one string from the first member to all: it passes the string, the others pass "", and
// each gets the first member's back.
using ShareInvitation = std::function<std::string(const std::string&)>;

// Ranks can share memory exactly if this is equal for them. SHARDWISE_HOST_ID overrides it.
std::string host_id();

// Unix sockets from the first member of a group to each of the others, for passing memory files.
// Only a process of the same user that knows the invitation's secret is let in.
class Links {
 public:
  Links(Membership members, const ShareInvitation& share);

  // On the first member. Does not wait for the others, and passes over one that has died.
  void send(const File& file) const;
  // On the others.
  File receive() const;

 private:
  void host(const ShareInvitation& share);
  void join(const std::string& invitation);

  Membership members_;
  std::vector<File> sockets_;
};

}  // namespace shardwise::shm
