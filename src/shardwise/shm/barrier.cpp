#include "shardwise/shm/barrier.h"

#include <algorithm>
#include <utility>

namespace shardwise::shm {

struct alignas(kCacheLine) Barrier::Slot {
  futex::Word round;
  Arrival arrival;
};
static_assert(sizeof(std::uint64_t) + offsetof(Arrival, label) == kCacheLine,
              "a round reads one cache line of each member");

struct Barrier::SlotPair {
  std::array<Slot, 2> slots;
  // This counts the members that sleep on one of `slots`.
  alignas(kCacheLine) futex::Word sleepers;
};

Barrier::Barrier(StatusTable& status_table, const LocalSockets& sockets, std::vector<int> members)
    : status_table_(status_table),
      members_(std::move(members)),
      place_(static_cast<int>(std::ranges::find(members_, status_table.rank()) - members_.begin())),
      segment_(Segment::map(sockets.share_memory(sizeof(SlotPair) * size()))),
      slot_pairs_(segment_->as<SlotPair>()) {}

Barrier::Slot& Barrier::slot(int place) const { return slot_pairs_[place].slots[round_ % 2]; }

const Arrival& Barrier::arrival(int place) const { return slot(place).arrival; }

const BufferInfo& Barrier::buffers(int place) const { return arrival(place).buffers; }

bool Barrier::has_posted(int place) const { return slot(place).round == round_; }

std::uint32_t Barrier::latest_round(int place) const {
  const std::uint32_t even = slot_pairs_[place].slots[0].round;
  const std::uint32_t odd = slot_pairs_[place].slots[1].round;
  return static_cast<std::int32_t>(odd - even) > 0 ? odd : even;
}

void Barrier::round(const Call& call, const BufferInfo& buffers) {
  post_and_wait(call, buffers);
  std::uint64_t checksum = 0;
  for (int place = 0; place < size(); ++place) {
    if (arrival(place).header != call.header) status_table_.fail(mismatch());
    checksum += arrival(place).checksum;
  }
  if (checksum == 0) return;
  // Everyone knows that some sizes differ, so all come to one more round to say theirs.
  const std::string sizes = call.part_sizes->describe(call.header.dtype) +
                            (call.label.empty() ? "" : " of " + std::string(call.label));
  Call explained{call.header, sizes, call.timeout};
  explained.header.tag = std::hash<std::string>()(sizes) | 1U;
  post_and_wait(explained, {});
  status_table_.fail(mismatch());
}

void Barrier::post_and_wait(const Call& call, const BufferInfo& buffers) {
  status_table_.check();
  ++round_;
  Slot& mine = slot(place_);
  mine.arrival.header = call.header;
  mine.arrival.buffers = buffers;
  mine.arrival.checksum =
      call.part_sizes == nullptr ? 0 : call.part_sizes->checksum(status_table_.rank());
  if (!call.label.empty()) mine.arrival.label.assign(call.label);
  mine.round = round_;
  if (slot_pairs_[place_].sleepers > 0) futex::wake_all(mine.round);
  if (on_arrival) on_arrival(mine.arrival);

  Watchdog watchdog(call.timeout);
  const auto look = [&] {
    const AwaitedMembers missing = awaited_members();
    if (missing.empty()) return;
    const auto failure = watchdog.check(status_table_, missing, describe(call.header, call.label));
    if (failure) status_table_.fail(*failure);
  };
  for (int place = 0; place < size(); ++place) {
    const auto is_ready = [&] { return has_posted(place); };
    wait_until(status_table_, slot(place).round, slot_pairs_[place].sleepers, is_ready, look);
  }
}

void Barrier::relay(int place, const Arrival& arrival) {
  const std::uint32_t round = latest_round(place) + 1;
  Slot& next = slot_pairs_[place].slots[round % 2];
  next.arrival = arrival;
  next.round = round;
  if (slot_pairs_[place].sleepers > 0) futex::wake_all(next.round);
}

AwaitedMembers Barrier::awaited_members() const {
  const Membership& group = status_table_.members();
  AwaitedMembers missing;
  for (int place = 0; place < size(); ++place) {
    if (has_posted(place)) continue;
    AwaitedMember awaited{members_[place], status_table_.status(members_[place]).for_collectives()};
    // Of a member on another host we know only what its proxy has passed on.
    const int proxy = group.proxy_of(awaited.member, group.host_of(group.rank));
    if (proxy != awaited.member && awaited.status.state < MemberState::kLeaving) {
      const Status status = status_table_.status(proxy);
      if (!has_posted(proxy)) continue;
      if (status.state >= MemberState::kLeft) awaited = {proxy, status};
    }
    const bool is_listed = std::ranges::count(missing, awaited.member, &AwaitedMember::member) > 0;
    if (!has_posted(place) && !is_listed) missing.push_back(awaited);
  }
  return missing;
}

std::vector<int> Barrier::stragglers() const {
  std::vector<int> late;
  for (int place = 0; place < size(); ++place) {
    if (latest_round(place) + 1 == latest_round(place_)) late.push_back(members_[place]);
  }
  return late;
}

Failure Barrier::mismatch() const {
  const auto call_at = [&](int place) {
    const Arrival& posted = arrival(place);
    return describe(posted.header, posted.header.tag == 0 ? "" : posted.label.str());
  };
  const auto job_rank_at = [&](int place) {
    return status_table_.members().job_ranks[members_[place]];
  };

  std::vector<int> leaving;
  for (int place = 0; place < size(); ++place) {
    if (arrival(place).header.is_leaving) leaving.push_back(job_rank_at(place));
  }
  if (!leaving.empty() && !arrival(place_).header.is_leaving) {
    return Failure::of_ranks(leaving, "left the process group, while rank " +
                                          std::to_string(job_rank_at(place_)) + " waited in " +
                                          call_at(place_));
  }

  std::string message = "the ranks made different collective calls:";
  std::vector<bool> listed(size());
  for (int first = 0; first < size(); ++first) {
    if (listed[first]) continue;
    std::vector<int> alike;
    for (int place = first; place < size(); ++place) {
      if (arrival(place).header != arrival(first).header) continue;
      listed[place] = true;
      alike.push_back(job_rank_at(place));
    }
    message += "\n  " + describe_ranks(alike) + ": " + call_at(first);
  }
  message += "\nEvery rank of a group must make the same calls, of the same sizes, in one order.";
  return {message, Failure::Kind::kMismatch};
}

}  // namespace shardwise::shm
