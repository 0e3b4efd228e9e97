#pragma once

// A barrier in shared memory, at which the members of a group also compare their calls.
//
// A collective is a series of *rounds*. In a round each member posts its header and waits until all
// have posted. Each member has two slots, which it uses in alternation. Whoever is past round n + 1
// knows that everyone has finished reading round n, so one wait a round is enough.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "shardwise/shm/watchdog.h"

namespace shardwise::shm {

// A member tells the others this about its buffers. Unlike its header, it may differ from theirs.
struct BufferInfo {
  std::uint64_t longest = 0;  // The bytes in the longest part that it offers.
  std::uint64_t segment = 0;  // The id of the segment in which its buffers lie, if any.
  // The staging buffers hold the parts themselves, and not their offsets in the segment.
  bool is_staged = true;
};

struct Arrival {
  Header header;
  BufferInfo buffers;
  std::uint64_t checksum = 0;
  // This is read only to word an error, so it stays off the first cache line.
  FixedString<3 * kCacheLine> label;
};

// A member's *place* is its index among the members of this barrier.
class Barrier {
 public:
  // Collective among neighbours. The arrivals of other hosts' members must be relayed.
  Barrier(StatusTable& status_table, const LocalSockets& sockets, std::vector<int> members);

  int size() const { return static_cast<int>(members_.size()); }
  int place() const { return place_; }
  int member_at(int place) const { return members_[place]; }

  // Returns when every member has posted the same call. Fails the group if one posts another, dies,
  // leaves or is late.
  void round(const Call& call, const BufferInfo& buffers = {});

  // What a member posted for the round just finished.
  const BufferInfo& buffers(int place) const;

  // Posts on behalf of a member of another host. `on_arrival` gets this member's own arrivals, so
  // that they can be sent to its proxies.
  void relay(int place, const Arrival& arrival);
  std::function<void(const Arrival&)> on_arrival;

  // The members that have not posted this one's latest round. Any thread may ask.
  std::vector<int> stragglers() const;

 private:
  struct Slot;
  struct SlotPair;

  Slot& slot(int place) const;
  const Arrival& arrival(int place) const;
  std::uint32_t latest_round(int place) const;

  void post_and_wait(const Call& call, const BufferInfo& buffers);
  bool has_posted(int place) const;
  AwaitedMembers awaited_members() const;
  Failure mismatch() const;

  StatusTable& status_table_;
  std::vector<int> members_;
  int place_;
  std::shared_ptr<Segment> segment_;
  SlotPair* slot_pairs_;
  std::uint32_t round_ = 0;
};

}  // namespace shardwise::shm
