#include "shardwise/shm/channel.h"

#include <algorithm>
#include <array>
#include <atomic>

namespace shardwise::shm {
namespace {

constexpr std::size_t kSlotBytes = 32 * kKiB;

struct alignas(kCacheLine) Slot {
  std::atomic<bool> is_full;
  std::uint32_t enclosed;
  Letter letter;
  alignas(kCacheLine) std::array<std::byte, kSlotBytes> bytes;
};
using Ring = std::array<Slot, 8>;

class RingChannel final : public Channel {
 public:
  RingChannel(Roster& roster, int neighbour, Ring& out, Ring& in)
      : roster_(roster), neighbour_(neighbour), out_(out), in_(in) {}

  std::size_t capacity() const override { return kSlotBytes; }

  bool write(const Letter& letter, Input enclosed) override {
    Slot& slot = out_[written_ % out_.size()];
    if (slot.is_full) return false;
    slot.letter = letter;
    slot.enclosed = enclosed.size();
    copy(slot.bytes.data(), enclosed);
    slot.is_full = true;
    ++written_;
    roster_.bell(neighbour_).ring();
    return true;
  }

  std::optional<Delivery> peek() override {
    const Slot& slot = in_[read_ % in_.size()];
    if (!slot.is_full) return std::nullopt;
    return Delivery{slot.letter, {slot.bytes.data(), slot.enclosed}};
  }

  void pop() override {
    in_[read_ % in_.size()].is_full = false;
    // Only a writer that has filled the ring is waiting for room.
    if (in_[(read_ + in_.size() - 1) % in_.size()].is_full) roster_.bell(neighbour_).ring();
    ++read_;
  }

  Status status() override { return roster_.status(neighbour_); }

 private:
  Roster& roster_;
  int neighbour_;
  Ring& out_;
  Ring& in_;
  std::size_t written_ = 0;
  std::size_t read_ = 0;
};

class WireChannel final : public Channel {
 public:
  WireChannel(Bridge& bridge, int member) : bridge_(bridge), member_(member) {}

  std::size_t capacity() const override { return 2 * kMiB; }

  bool write(const Letter& letter, Input enclosed) override {
    constexpr std::size_t kLongestBacklog = 8;
    if (bridge_.backlog(member_) >= kLongestBacklog) return false;
    const Parcel parcel(Parcel::Topic::kLetter, sizeof letter + enclosed.size());
    copy(parcel.contents().data(), bytes_of(letter));
    copy(parcel.contents().data() + sizeof letter, enclosed);
    bridge_.send(member_, parcel);
    return true;
  }

  std::optional<Delivery> peek() override {
    if (!oldest_) oldest_ = bridge_.take(member_, Parcel::Topic::kLetter);
    if (!oldest_) return std::nullopt;
    const Input contents = oldest_->contents();
    return Delivery{read_as<Letter>(contents), contents.subspan(sizeof(Letter))};
  }

  void pop() override { oldest_.reset(); }

  bool is_flushed() override {
    return bridge_.backlog(member_) == 0 || status().presence >= Presence::kDraining;
  }

  Status status() override { return bridge_.status(member_); }

 private:
  Bridge& bridge_;
  int member_;
  std::optional<Parcel> oldest_;
};

}  // namespace

Channels::Channels(Roster& roster, const Links& links, Bridge* bridge)
    : roster_(roster),
      bridge_(bridge),
      neighbours_(roster.members().neighbours()),
      rings_(Segment::map(
          links.share_memory(sizeof(Ring) * neighbours_.size() * neighbours_.size()))) {}

std::unique_ptr<Channel> Channels::to(int member) const {
  if (!roster_.members().is_neighbour(member)) {
    return std::make_unique<WireChannel>(*bridge_, member);
  }
  const auto ring = [&](int from, int to) -> Ring& {
    const auto place = [&](int one) {
      return std::ranges::find(neighbours_, one) - neighbours_.begin();
    };
    return rings_->as<Ring>()[(place(from) * std::ssize(neighbours_)) + place(to)];
  };
  return std::make_unique<RingChannel>(roster_, member, ring(roster_.rank(), member),
                                       ring(member, roster_.rank()));
}

}  // namespace shardwise::shm
