#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "shardwise/shm/bridge.h"
#include "shardwise/shm/roster.h"

namespace shardwise::shm {

// One step in the passing of a message. See mailroom.h.
struct Letter {
  enum class Kind : std::uint8_t { kOffer, kRequest, kPiece, kReceipt };

  Kind kind = Kind::kOffer;
  std::uint64_t id = 0;  // Of the message, among its sender's.
  // In an offer: the call, and where the sender has the bytes.
  Header header{};
  const std::byte* address = nullptr;
};

// Letters to and from one member, in order, each with bytes enclosed. Nothing here blocks, and the
// bell of whoever can go on is rung.
class Channel {
 public:
  struct Delivery {
    Letter letter;
    Input enclosed;
  };

  Channel() = default;
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  // The most that a letter can enclose.
  virtual std::size_t capacity() const = 0;
  // False if there is no room for now.
  virtual bool write(const Letter& letter, Input enclosed) = 0;
  // Whether all that was written would arrive if this process ended now, or is of no more use.
  virtual bool is_flushed() { return true; }
  // The oldest letter, which stays valid until `pop`.
  virtual std::optional<Delivery> peek() = 0;
  virtual void pop() = 0;
  // The other member's. If it has gone, all its letters can be read.
  virtual Status status() = 0;
};

// Makes a member's channels: rings in shared memory to neighbours, and wires to the others.
class Channels {
 public:
  Channels(Roster& roster, const Links& links, Bridge* bridge);
  std::unique_ptr<Channel> to(int member) const;

 private:
  Roster& roster_;
  Bridge* bridge_;
  std::vector<int> neighbours_;
  std::shared_ptr<Segment> rings_;  // One for each ordered pair. Unused ones take no memory.
};

}  // namespace shardwise::shm
