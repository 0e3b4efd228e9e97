#pragma once

// A member's connections to the members on other hosts.
//
// On each other host a member has a *proxy*, which copies its arrivals to a barrier for the whole
// group, and its status to the status table. So calls are compared, and failures noticed, across
// hosts by the code that does it within one.

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shardwise/shm/barrier.h"
#include "shardwise/transport/connection.h"

namespace shardwise::transport {

// Any thread may call this, but only one may use its barrier. This member's doorbell rings whenever
// a packet has come or gone.
class RemotePeers {
 public:
  RemotePeers(shm::StatusTable& status_table, const shm::LocalSockets& sockets,
              std::unique_ptr<Network> network);
  RemotePeers(const RemotePeers&) = delete;
  RemotePeers& operator=(const RemotePeers&) = delete;
  ~RemotePeers() { close(); }

  // This barrier spans the whole group, so a member's place in it is its rank.
  shm::Barrier& barrier() { return barrier_; }

  // The first of these for a member opens the connection to it.
  void send(int member, Packet packet);
  std::optional<Packet> take(int member, Packet::Topic topic);
  std::size_t backlog(int member);
  // The member's status as of the packets that have come. The status table may be ahead of them.
  shm::Status status(int member);

  // Gives what was sent a moment to arrive, and closes the connections.
  void close();

 private:
  struct Peer {
    std::deque<Packet> data;
    std::deque<Packet> frames;
    shm::Status status;
    bool needs_no_more = false;  // It has answered our last status, or is out of reach.
    std::unique_ptr<Connection> connection;
  };

  Peer& open(int member);
  void deliver(int member, Packet packet);
  void update(int member, const shm::Status& status);
  void announce(const shm::Status& status);

  shm::StatusTable& status_table_;
  shm::Barrier barrier_;
  std::unique_ptr<Network> network_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  shm::Status own_status_{shm::MemberState::kPresent};
  bool is_closed_ = false;
};

}  // namespace shardwise::transport
