#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "shardwise/transport/packet.h"

namespace shardwise::transport {

// Carries packets to and from one member, in order. Threads of its own do the blocking, so that
// whoever waits for a packet can time out and be interrupted as in any other wait.
class Connection {
 public:
  // The connection's own threads call these.
  struct Listener {
    std::function<void(Packet)> on_received;
    std::function<void()> on_sent;
    std::function<void()> on_lost;
  };

  Connection(Network& network, int member, Listener listener);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  // The network must have been closed, since only that ends the threads' calls.
  ~Connection();

  void send(Packet packet);
  // Returns how many packets of calls would be lost if this process ended now. A status does not
  // count, since the member can finish a call without it, and may have frozen before it came.
  std::size_t backlog() const;

 private:
  void write();
  void read();

  Network& network_;
  int member_;
  Listener listener_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Packet> queue_;
  bool is_stopping_ = false;

  std::jthread writer_;
  std::jthread reader_;
};

}  // namespace shardwise::transport
