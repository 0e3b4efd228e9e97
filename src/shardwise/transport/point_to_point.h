#pragma once

// Messages from one member to another, by a rendezvous protocol as in MPI.
//
// A send begins with a *request to send*, which waits at the other end for a receive with its tag.
// The receiver compares the two calls, takes the bytes and answers with an *ack*. It finds them in
// the request if they are few, or reads them from the sender's memory, or else answers *clear to
// send*, and they come as *data* frames. So a send ends only once it has been received, and both
// ends learn of a mismatch.
//
// Whoever waits for a message moves all of them along. While nobody does, a background thread does.

#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "shardwise/shm/watchdog.h"
#include "shardwise/transport/channel.h"

namespace shardwise::transport {

// Any thread may call this.
class PointToPoint {
 public:
  static constexpr int kAnyone = -1;

  // One end of a message.
  struct Transfer;
  using Handle = std::shared_ptr<Transfer>;
  // This is called when the transfer ends, with the member at the other end. The bytes must stay
  // valid until then.
  using Completion = std::function<void(int peer, const std::optional<Failure>&)>;

  PointToPoint(shm::StatusTable& status_table, const shm::LocalSockets& sockets,
               RemotePeers* remote_peers);
  PointToPoint(const PointToPoint&) = delete;
  PointToPoint& operator=(const PointToPoint&) = delete;
  ~PointToPoint() { close(); }

  // Messages with one sender and tag are received in the order they were sent.
  Handle send(shm::Input bytes, kernels::DType dtype, int to, int tag, Completion done);
  Handle receive(shm::Output bytes, kernels::DType dtype, int from, int tag, Completion done);

  // A transfer may lie idle for any time. From now on someone depends on it, and the group fails if
  // it does not end within `timeout` or its peer goes.
  void watch(const Handle& transfer, shm::Duration timeout);
  // Returns when a watched transfer has ended, well or not. Raises after `limit`, and leaves it be.
  void wait(const Handle& transfer, std::optional<shm::Duration> limit = std::nullopt);

  // Leaves the group, which ends all transfers.
  void close();

 private:
  struct Outgoing {
    Frame frame;
    shm::Input payload{};
    Handle ends{};  // The receive that is over once this is on its way.
  };

  struct Peer {
    std::unique_ptr<Channel> channel;
    std::deque<Outgoing> outgoing;
    std::vector<Handle> ending;  // Their acks are written, but maybe not flushed.
  };

  struct EarlyRequest {
    int from;
    Frame frame;
    std::vector<std::byte> payload;
  };

  // Runs `step` and moves frames along under the lock, then completions outside it.
  template <class Step>
  void advance(const Step& step);
  Handle begin(shm::CallKind kind, shm::Output bytes, kernels::DType dtype, int peer, int tag,
               Completion done);
  std::vector<int> candidates(const Transfer& transfer) const;

  void exchange_frames();
  void read(int from, const Frame& frame, shm::Input payload);
  void accept(const Handle& receive, int from, const Frame& request, shm::Input payload);
  void send_ack(const Handle& receive);
  void flush(Peer& peer);
  void end(const Handle& transfer, const std::optional<Failure>& failure = std::nullopt);
  void inspect();
  void serve();

  shm::StatusTable& status_table_;
  Channels channels_;

  std::mutex mutex_;  // Guards the rest.
  std::vector<Peer> peers_;
  std::vector<int> open_;                   // The members that have a channel.
  std::list<Handle> transfers_;             // Oldest first.
  std::list<EarlyRequest> early_requests_;  // These came before their receive.
  std::vector<Handle> ended_;
  std::uint64_t next_id_ = 0;
  int waiters_ = 0;
  bool is_listening_ = false;  // The background thread counts as a sleeper on the doorbell.
  std::thread thread_;
};

}  // namespace shardwise::transport
