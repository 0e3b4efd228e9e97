#pragma once

#include <memory>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "shardwise/shm/communicator.h"

namespace shardwise::comm {

// Finds the other members through `store` and connects to them. Collective. Raises on every member
// if they are not all on one host.
std::unique_ptr<shm::Communicator> rendezvous(c10d::Store& store, shm::Membership members);

}  // namespace shardwise::comm
