#include "shardwise/shm/membership.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>

namespace shardwise::shm {

int Membership::host_count() const { return hosts.empty() ? 1 : std::ranges::max(hosts) + 1; }

std::vector<int> Membership::members_on(int host) const {
  std::vector<int> members;
  for (int member = 0; member < size(); ++member) {
    if (host_of(member) == host) members.push_back(member);
  }
  return members;
}

// A member's place on its host picks the proxy, so that with equal hosts two members are each
// other's proxy.
int Membership::proxy_of(int member, int host) const {
  if (host_of(member) == host) return member;
  const std::size_t place = std::count(hosts.begin(), hosts.begin() + member, hosts[member]);
  const std::vector<int> candidates = members_on(host);
  return candidates[place % candidates.size()];
}

void Membership::check_member(int member, const char* role) const {
  if (member >= 0 && member < size()) return;
  throw std::invalid_argument(std::string(role) + " must be a rank of the group, from 0 to " +
                              std::to_string(size() - 1) + ", got rank " + std::to_string(member));
}

std::string host_id() {
  const char* chosen = std::getenv("SHARDWISE_HOST_ID");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  // Abstract sockets reach as far as the network namespace.
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return boot + " " + std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
}

}  // namespace shardwise::shm
