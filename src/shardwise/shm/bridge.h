#pragma once

// A member's wires to other hosts.
//
// On each other host a member has a *proxy*, which copies its posts to a board for the whole group
// and its status to the roster. So calls are compared, and failures noticed, across hosts by the
// code that does it within one.

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shardwise/shm/board.h"
#include "shardwise/shm/wire.h"

namespace shardwise::shm {

// Any thread may call a bridge, but only one its board. This member's bell rings whenever a parcel
// has come or gone.
class Bridge {
 public:
  Bridge(Roster& roster, const Links& links, std::unique_ptr<Network> network);
  Bridge(const Bridge&) = delete;
  Bridge& operator=(const Bridge&) = delete;
  ~Bridge() { close(); }

  // A member's place on it is its rank.
  Board& board() { return board_; }

  // The first of these for a member opens the wire to it.
  void send(int member, Parcel parcel);
  std::optional<Parcel> take(int member, Parcel::Topic topic);
  std::size_t backlog(int member);
  // As of the parcels that have come, whereas the roster may be ahead of them.
  Status status(int member);

  // Gives what was sent a moment to arrive, and cuts the wires.
  void close();

 private:
  struct Peer {
    std::deque<Parcel> data;
    std::deque<Parcel> letters;
    Status status;
    bool needs_no_more = false;  // It has answered our last status, or is out of reach.
    std::unique_ptr<Wire> wire;
  };

  Peer& open(int member);
  void deliver(int member, Parcel parcel);
  void update(int member, const Status& status);
  void announce(const Status& status);

  Roster& roster_;
  Board board_;
  std::unique_ptr<Network> network_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  Status own_status_{Presence::kPresent};
  bool is_closed_ = false;
};

}  // namespace shardwise::shm
