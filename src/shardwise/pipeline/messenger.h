#pragma once

// The messages between the ranks of a pipeline. Each begins with a *header* of a fixed size, which
// says what follows, so shapes may change from one to the next. Those from one rank to another
// arrive in order.

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "shardwise/pipeline/packet.h"

namespace shardwise::pipeline {

// A rank sends this in place of what it could not compute.
struct FailureNotice {
  int rank;  // This is the rank that failed, as the job numbers it.
  std::string cause;
};

class Messenger {
 public:
  explicit Messenger(DeviceMesh pipeline_mesh);

  // These two return without waiting for the receiver.
  void send(const Packet& packet, int to);
  void send(const FailureNotice& failure, int to);

  std::variant<Tensors, FailureNotice> receive(int from);

  // Waits for all sends.
  void flush();

 private:
  struct Sent {
    comm::Pending pending;
    at::Tensor bytes;
  };

  struct Peer {
    std::deque<Sent> unconfirmed;
    std::int64_t confirmed = 0;  // The peer is known to have had this many tensors from this rank.
    std::int64_t received = 0;   // This rank has had this many from the peer.
  };

  void post_header(std::int64_t culprit, std::span<const std::int64_t> words, int to);
  void post(const at::Tensor& flat, int to);
  void fill(const at::Tensor& flat, int from);
  static void confirm(Peer& peer, std::int64_t count);

  DeviceMesh pipeline_mesh_;
  const comm::Group& group_;
  std::vector<Peer> peers_;
};

}  // namespace shardwise::pipeline
