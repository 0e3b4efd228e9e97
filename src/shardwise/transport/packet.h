#pragma once

#include <cstdint>
#include <memory>

#include "shardwise/transport/network.h"

namespace shardwise::transport {

// What crosses the network: bytes with a topic. Copies of a packet share its bytes.
class Packet {
 public:
  enum class Topic : std::uint8_t { kStatus, kGoodbye, kArrival, kData, kFrame };

  Packet(Topic topic, std::size_t bytes);
  Packet(Topic topic, shm::Input contents);

  Topic topic() const { return envelope().topic; }
  bool belongs_to_call() const { return topic() != Topic::kStatus && topic() != Topic::kGoodbye; }
  shm::Output contents() const { return {buffer_.get() + shm::kCacheLine, envelope().bytes}; }

  void send(Network& network, int member) const;
  static Packet receive(Network& network, int member);

 private:
  struct Envelope {
    Topic topic;
    std::size_t bytes;
  };

  Envelope envelope() const { return shm::read_as<Envelope>({buffer_.get(), shm::kCacheLine}); }
  shm::Output remainder() const;

  std::shared_ptr<std::byte[]> buffer_;  // NOLINT(*-avoid-c-arrays): left uninitialised
};

}  // namespace shardwise::transport
