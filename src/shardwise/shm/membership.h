#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace shardwise::shm {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

// Who is in a group, and where. A *member* is a rank as the group numbers it.
struct Membership {
  int rank = 0;
  std::vector<int> job_ranks;  // Each member's rank in the whole job, which messages use.
  Duration timeout = std::chrono::minutes(30);
  // A wait that lasts longer than this is reported on stderr.
  Duration report_after = std::chrono::minutes(1);
  std::vector<int> hosts{};  // Each member's host, counted from 0. Empty if there is only one.
  // This counts the ranks of all groups together, if known, since they compete for the cores.
  int ranks_on_host = 0;

  int size() const { return static_cast<int>(job_ranks.size()); }
  std::string name_of(int member) const { return "rank " + std::to_string(job_ranks[member]); }

  int host_count() const;
  int host_of(int member) const { return hosts.empty() ? 0 : hosts[member]; }
  bool is_neighbour(int member) const { return host_of(member) == host_of(rank); }
  std::vector<int> members_on(int host) const;
  // The members on this one's host, itself included.
  std::vector<int> neighbours() const { return members_on(host_of(rank)); }

  // The member of `host` that speaks for `member` there: on its own host, itself.
  int proxy_of(int member, int host) const;

  // Throws std::invalid_argument unless `member` is one. `role` is what the caller took it for.
  void check_member(int member, const char* role) const;
};

// Ranks can share memory exactly if this is equal for them. SHARDWISE_HOST_ID overrides it.
std::string host_id();

}  // namespace shardwise::shm
