#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "shardwise/transport/network.h"

namespace shardwise::comm {

// Makes the backend that joins hosts: Gloo, whose headers torch does not ship. It serves the whole
// group, and only its `send` and `recv` are used.
using BackendFactory = std::function<c10::intrusive_ptr<c10d::Backend>(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    std::chrono::milliseconds timeout)>;

// Collective.
std::unique_ptr<transport::Network> connect_hosts(const BackendFactory& factory,
                                                  const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int size,
                                                  std::chrono::milliseconds timeout);

}  // namespace shardwise::comm
