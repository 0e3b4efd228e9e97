#include "shardwise/transport/packet.h"

#include <algorithm>
#include <array>

namespace shardwise::transport {
namespace {

// A receive must know its size in advance. So a packet travels as a head of this size, which starts
// with its envelope, and then the remainder.
constexpr std::size_t kHeadBytes = 2 * shm::kKiB;

}  // namespace

Packet::Packet(Topic topic, std::size_t bytes)
    : buffer_(new std::byte[std::max(kHeadBytes, shm::kCacheLine + bytes)]) {
  std::fill_n(buffer_.get(), kHeadBytes, std::byte{});
  shm::copy(buffer_.get(), shm::bytes_of(Envelope{topic, bytes}));
}

Packet::Packet(Topic topic, shm::Input contents) : Packet(topic, contents.size()) {
  shm::copy(this->contents().data(), contents);
}

shm::Output Packet::remainder() const {
  return shm::piece(contents(), kHeadBytes - shm::kCacheLine, contents().size());
}

void Packet::send(Network& network, int member) const {
  network.send(member, {buffer_.get(), kHeadBytes});
  if (!remainder().empty()) network.send(member, remainder());
}

Packet Packet::receive(Network& network, int member) {
  std::array<std::byte, kHeadBytes> head{};
  network.receive(member, head);
  const auto envelope = shm::read_as<Envelope>(head);
  Packet packet(envelope.topic, envelope.bytes);
  shm::copy(packet.buffer_.get(), head);
  if (!packet.remainder().empty()) network.receive(member, packet.remainder());
  return packet;
}

}  // namespace shardwise::transport
