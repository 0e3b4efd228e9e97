#include "shardwise/transport/channel.h"

#include <algorithm>
#include <array>
#include <atomic>

namespace shardwise::transport {
namespace {

constexpr std::size_t kSlotBytes = 32 * shm::kKiB;

struct alignas(shm::kCacheLine) Slot {
  std::atomic<bool> is_full;
  std::uint32_t payload;
  Frame frame;
  alignas(shm::kCacheLine) std::array<std::byte, kSlotBytes> bytes;
};
using Ring = std::array<Slot, 8>;

class RingChannel final : public Channel {
 public:
  RingChannel(shm::StatusTable& status_table, int neighbour, Ring& out, Ring& in)
      : status_table_(status_table), neighbour_(neighbour), out_(out), in_(in) {}

  std::size_t capacity() const override { return kSlotBytes; }

  bool write(const Frame& frame, shm::Input payload) override {
    Slot& slot = out_[written_ % out_.size()];
    if (slot.is_full) return false;
    slot.frame = frame;
    slot.payload = payload.size();
    shm::copy(slot.bytes.data(), payload);
    slot.is_full = true;
    ++written_;
    status_table_.doorbell(neighbour_).ring();
    return true;
  }

  std::optional<Delivery> peek() override {
    const Slot& slot = in_[read_ % in_.size()];
    if (!slot.is_full) return std::nullopt;
    return Delivery{slot.frame, {slot.bytes.data(), slot.payload}};
  }

  void pop() override {
    in_[read_ % in_.size()].is_full = false;
    // Only a writer that has filled the ring is waiting for room.
    if (in_[(read_ + in_.size() - 1) % in_.size()].is_full)
      status_table_.doorbell(neighbour_).ring();
    ++read_;
  }

  shm::Status status() override { return status_table_.status(neighbour_); }

 private:
  shm::StatusTable& status_table_;
  int neighbour_;
  Ring& out_;
  Ring& in_;
  std::size_t written_ = 0;
  std::size_t read_ = 0;
};

class NetworkChannel final : public Channel {
 public:
  NetworkChannel(RemotePeers& remote_peers, int member)
      : remote_peers_(remote_peers), member_(member) {}

  std::size_t capacity() const override { return 2 * shm::kMiB; }

  bool write(const Frame& frame, shm::Input payload) override {
    constexpr std::size_t kLongestBacklog = 8;
    if (remote_peers_.backlog(member_) >= kLongestBacklog) return false;
    const Packet packet(Packet::Topic::kFrame, sizeof frame + payload.size());
    shm::copy(packet.contents().data(), shm::bytes_of(frame));
    shm::copy(packet.contents().data() + sizeof frame, payload);
    remote_peers_.send(member_, packet);
    return true;
  }

  std::optional<Delivery> peek() override {
    if (!oldest_) oldest_ = remote_peers_.take(member_, Packet::Topic::kFrame);
    if (!oldest_) return std::nullopt;
    const shm::Input contents = oldest_->contents();
    return Delivery{shm::read_as<Frame>(contents), contents.subspan(sizeof(Frame))};
  }

  void pop() override { oldest_.reset(); }

  bool is_flushed() override {
    return remote_peers_.backlog(member_) == 0 || status().state >= shm::MemberState::kDraining;
  }

  shm::Status status() override { return remote_peers_.status(member_); }

 private:
  RemotePeers& remote_peers_;
  int member_;
  std::optional<Packet> oldest_;
};

}  // namespace

Channels::Channels(shm::StatusTable& status_table, const shm::LocalSockets& sockets,
                   RemotePeers* remote_peers)
    : status_table_(status_table),
      remote_peers_(remote_peers),
      neighbours_(status_table.members().neighbours()),
      rings_(shm::Segment::map(
          sockets.share_memory(sizeof(Ring) * neighbours_.size() * neighbours_.size()))) {}

std::unique_ptr<Channel> Channels::to(int member) const {
  if (!status_table_.members().is_neighbour(member)) {
    return std::make_unique<NetworkChannel>(*remote_peers_, member);
  }
  const auto ring = [&](int from, int to) -> Ring& {
    const auto place = [&](int one) {
      return std::ranges::find(neighbours_, one) - neighbours_.begin();
    };
    return rings_->as<Ring>()[(place(from) * std::ssize(neighbours_)) + place(to)];
  };
  return std::make_unique<RingChannel>(status_table_, member, ring(status_table_.rank(), member),
                                       ring(member, status_table_.rank()));
}

}  // namespace shardwise::transport
