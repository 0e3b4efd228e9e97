#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "shardwise/shm/status_table.h"
#include "shardwise/transport/remote_peers.h"

namespace shardwise::transport {

// One step in the passing of a message. point_to_point.h describes the protocol.
struct Frame {
  enum class Kind : std::uint8_t { kRequestToSend, kClearToSend, kData, kAck };

  Kind kind = Kind::kRequestToSend;
  std::uint64_t id = 0;  // This numbers the message among those of its sender.
  // Only a request to send has these two: the call, and where the sender has the bytes.
  shm::Header header{};
  const std::byte* address = nullptr;
};

// Carries frames to and from one member, in order, each with a payload. Nothing here blocks, and it
// rings the doorbell of whoever can go on.
class Channel {
 public:
  struct Delivery {
    Frame frame;
    shm::Input payload;
  };

  Channel() = default;
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  // The most bytes that one frame's payload can have.
  virtual std::size_t capacity() const = 0;
  // Returns false if there is no room for now.
  virtual bool write(const Frame& frame, shm::Input payload) = 0;
  // Whether all that was written would arrive if this process ended now, or is of no more use.
  virtual bool is_flushed() { return true; }
  // The oldest frame, which stays valid until `pop`.
  virtual std::optional<Delivery> peek() = 0;
  virtual void pop() = 0;
  // The other member's status. If it has gone, all its frames can be read.
  virtual shm::Status status() = 0;
};

// Makes a member's channels: rings in shared memory to neighbours, and connections to the others.
class Channels {
 public:
  Channels(shm::StatusTable& status_table, const shm::LocalSockets& sockets,
           RemotePeers* remote_peers);
  std::unique_ptr<Channel> to(int member) const;

 private:
  shm::StatusTable& status_table_;
  RemotePeers* remote_peers_;
  std::vector<int> neighbours_;
  // There is a ring for each ordered pair. Unused ones take no memory.
  std::shared_ptr<shm::Segment> rings_;
};

}  // namespace shardwise::transport
