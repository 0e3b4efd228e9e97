#pragma once

#include "shardwise/comm/group.h"

namespace shardwise::comm {

// Makes a CPU process group on the shardwise backend, of the ranks that meet in `store`. The
// arguments are those of Backend. Collective.
Group join_group(const c10::intrusive_ptr<c10d::Store>& store, const shm::Membership& members,
                 const BackendFactory& between_hosts = {}, const Backend* world = nullptr);

}  // namespace shardwise::comm
