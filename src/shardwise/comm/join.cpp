#include "shardwise/comm/join.h"

#include <utility>

namespace shardwise::comm {

Group join_group(const c10::intrusive_ptr<c10d::Store>& store, const shm::Membership& members,
                 const BackendFactory& between_hosts, const Backend* world) {
  constexpr auto kCustom = c10d::ProcessGroup::BackendType::CUSTOM;
  auto joined = c10::make_intrusive<c10d::ProcessGroup>(store, members.rank, members.size());
  joined->setBackend(at::kCPU, kCustom,
                     c10::make_intrusive<Backend>(store, members, between_hosts, world));
  joined->setDefaultBackend(kCustom);
  return Group(std::move(joined));
}

}  // namespace shardwise::comm
