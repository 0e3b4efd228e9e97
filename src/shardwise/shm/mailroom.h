#pragma once

// Messages from one member to another.
//
// A send makes an *offer*, which waits at the other end for a receive with its tag. The receiver
// compares the two calls, takes the bytes and answers with a *receipt*. It finds them enclosed in
// the offer if they are few, or reads them from the sender's memory, or else sends a *request* for
// them to come in *pieces*. So a send ends only once it has been received, and both ends learn of a
// mismatch.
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

#include "shardwise/shm/channel.h"
#include "shardwise/shm/watch.h"

namespace shardwise::shm {

// Any thread may call a mailroom.
class Mailroom {
 public:
  static constexpr int kAnyone = -1;

  // One end of a message.
  struct Transfer;
  using Handle = std::shared_ptr<Transfer>;
  // Gets the member at the other end. The bytes must stay valid until then.
  using Completion = std::function<void(int peer, const std::optional<Failure>&)>;

  Mailroom(Roster& roster, const Links& links, Bridge* bridge);
  Mailroom(const Mailroom&) = delete;
  Mailroom& operator=(const Mailroom&) = delete;
  ~Mailroom() { close(); }

  // Messages with one sender and tag are received in the order they were sent.
  Handle send(Input bytes, kernels::DType dtype, int to, int tag, Completion done);
  Handle receive(Output bytes, kernels::DType dtype, int from, int tag, Completion done);

  // A transfer may lie idle for any time. From now on someone depends on it, and the group fails if
  // it does not end within `timeout` or its peer goes.
  void watch(const Handle& transfer, Duration timeout);
  // Returns when a watched transfer has ended, well or not. Raises after `limit`, and leaves it be.
  void wait(const Handle& transfer, std::optional<Duration> limit = std::nullopt);

  // Leaves the group, which ends all transfers.
  void close();

 private:
  struct Outgoing {
    Letter letter;
    Input enclosed{};
    Handle ends{};  // The receive that is over once this is on its way.
  };

  struct Peer {
    std::unique_ptr<Channel> channel;
    std::deque<Outgoing> outgoing;
    std::vector<Handle> ending;  // Their receipts are written, but maybe not flushed.
  };

  struct Offer {
    int from;
    Letter letter;
    std::vector<std::byte> enclosed;
  };

  // Runs `step` and moves letters along under the lock, then completions outside it.
  template <class Step>
  void advance(const Step& step);
  Handle begin(CallKind kind, Output bytes, kernels::DType dtype, int peer, int tag,
               Completion done);
  std::vector<int> candidates(const Transfer& transfer) const;

  void exchange_letters();
  void read(int from, const Letter& letter, Input enclosed);
  void accept(const Handle& receive, int from, const Letter& offer, Input enclosed);
  void send_receipt(const Handle& receive);
  void flush(Peer& peer);
  void end(const Handle& transfer, const std::optional<Failure>& failure = std::nullopt);
  void inspect();
  void serve();

  Roster& roster_;
  Channels channels_;

  std::mutex mutex_;  // Guards the rest.
  std::vector<Peer> peers_;
  std::vector<int> open_;        // The members that have a channel.
  std::list<Handle> transfers_;  // Oldest first.
  std::list<Offer> offers_;      // Those that came before their receive.
  std::vector<Handle> ended_;
  std::uint64_t next_id_ = 0;
  int waiters_ = 0;
  bool is_listening_ = false;  // The background thread counts as a sleeper on the bell.
  std::thread thread_;
};

}  // namespace shardwise::shm
