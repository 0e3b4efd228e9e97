#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardwise/shm/file.h"
#include "shardwise/shm/membership.h"

namespace shardwise::shm {

// Carries one string from the first neighbour to all: it passes the string, the others pass "", and
// each gets the first one's back.
using ShareInvitation = std::function<std::string(const std::string&)>;

// Unix sockets from the first member on a host to its neighbours, for passing memory files.
// Only a process of the same user that knows the invitation's secret is let in.
class LocalSockets {
 public:
  LocalSockets(const Membership& members, const ShareInvitation& share);

  bool is_first() const { return job_rank_ == job_ranks_.front(); }

  // Creates a memory file on the first member, and returns the same file on the others. Nobody
  // compares `bytes`.
  File share_memory(std::size_t bytes) const;

  // The first member calls this. It does not wait for the others, and passes over one that has
  // died.
  void send(const File& file) const;
  // The other members call this.
  File receive() const;

 private:
  void host(const ShareInvitation& share);
  void join(const std::string& invitation);

  int job_rank_;
  std::vector<int> job_ranks_;  // These are the ranks of all neighbours in the job.
  Duration timeout_;
  std::vector<File> sockets_;
};

}  // namespace shardwise::shm
