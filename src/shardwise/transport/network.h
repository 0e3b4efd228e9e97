#pragma once

#include "shardwise/shm/bytes.h"

namespace shardwise::transport {

// Carries bytes between members on different hosts. For each member and direction there is one call
// at a time, and a receive has the size of the send that it meets. Calls block, without a timeout,
// and throw if the connection is lost.
class Network {
 public:
  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  virtual void send(int member, shm::Input bytes) = 0;
  virtual void receive(int member, shm::Output bytes) = 0;
  // Loses all connections, which ends the calls in progress.
  virtual void close() = 0;
};

}  // namespace shardwise::transport
