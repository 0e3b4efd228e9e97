#pragma once

#include <memory>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "shardwise/comm/network.h"
#include "shardwise/transport/communicator.h"

namespace shardwise::comm {

// Finds the other members and their hosts through `store`, and connects to them. Collective. With
// no `factory` it raises on every member unless they are all on one host. `world` may be null.
std::shared_ptr<transport::Communicator> rendezvous(const c10::intrusive_ptr<c10d::Store>& store,
                                                    shm::Membership members,
                                                    const BackendFactory& factory,
                                                    const shm::StatusTable* world);

}  // namespace shardwise::comm
