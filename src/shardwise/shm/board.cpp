#include "shardwise/shm/board.h"

#include <algorithm>
#include <utility>

namespace shardwise::shm {

struct alignas(kCacheLine) Board::Slot {
  futex::Word round;
  Post post;
};
static_assert(sizeof(std::uint64_t) + offsetof(Post, label) == kCacheLine,
              "a round reads one cache line of each member");

struct Board::Desk {
  std::array<Slot, 2> slots;
  alignas(kCacheLine) futex::Word sleepers;  // Members asleep on one of `slots`.
};

Board::Board(Roster& roster, const Links& links, std::vector<int> members)
    : roster_(roster),
      members_(std::move(members)),
      place_(static_cast<int>(std::ranges::find(members_, roster.rank()) - members_.begin())),
      segment_(Segment::map(links.share_memory(sizeof(Desk) * size()))),
      desks_(segment_->as<Desk>()) {}

Board::Slot& Board::slot(int place) const { return desks_[place].slots[round_ % 2]; }

const Post& Board::post(int place) const { return slot(place).post; }

const Note& Board::note(int place) const { return post(place).note; }

bool Board::has_posted(int place) const { return slot(place).round == round_; }

std::uint32_t Board::latest_round(int place) const {
  const std::uint32_t even = desks_[place].slots[0].round;
  const std::uint32_t odd = desks_[place].slots[1].round;
  return static_cast<std::int32_t>(odd - even) > 0 ? odd : even;
}

void Board::round(const Call& call, const Note& note) {
  post_and_wait(call, note);
  std::uint64_t balance = 0;
  for (int place = 0; place < size(); ++place) {
    if (post(place).header != call.header) roster_.fail(mismatch());
    balance += post(place).balance;
  }
  if (balance == 0) return;
  // Everyone knows that some sizes differ, so all come to one more round to say theirs.
  const std::string sizes = call.ledger->describe(call.header.dtype) +
                            (call.label.empty() ? "" : " of " + std::string(call.label));
  Call explained{call.header, sizes, call.timeout};
  explained.header.tag = std::hash<std::string>()(sizes) | 1U;
  post_and_wait(explained, {});
  roster_.fail(mismatch());
}

void Board::post_and_wait(const Call& call, const Note& note) {
  roster_.check();
  ++round_;
  Slot& mine = slot(place_);
  mine.post.header = call.header;
  mine.post.note = note;
  mine.post.balance = call.ledger == nullptr ? 0 : call.ledger->balance(roster_.rank());
  if (!call.label.empty()) mine.post.label.assign(call.label);
  mine.round = round_;
  if (desks_[place_].sleepers > 0) futex::wake_all(mine.round);
  if (on_post) on_post(mine.post);

  Watch watch(call.timeout);
  const auto look = [&] {
    const Absentees missing = absentees();
    if (missing.empty()) return;
    const auto failure = watch.look(roster_, missing, describe(call.header, call.label));
    if (failure) roster_.fail(*failure);
  };
  for (int place = 0; place < size(); ++place) {
    const auto is_ready = [&] { return has_posted(place); };
    wait_until(roster_, slot(place).round, desks_[place].sleepers, is_ready, look);
  }
}

void Board::relay(int place, const Post& post) {
  const std::uint32_t round = latest_round(place) + 1;
  Slot& next = desks_[place].slots[round % 2];
  next.post = post;
  next.round = round;
  if (desks_[place].sleepers > 0) futex::wake_all(next.round);
}

Absentees Board::absentees() const {
  const Membership& group = roster_.members();
  Absentees missing;
  for (int place = 0; place < size(); ++place) {
    if (has_posted(place)) continue;
    Absentee absentee{members_[place], roster_.status(members_[place]).for_collectives()};
    // Of a member on another host we know only what its proxy has passed on.
    const int proxy = group.proxy_of(absentee.member, group.host_of(group.rank));
    if (proxy != absentee.member && absentee.status.presence < Presence::kLeaving) {
      const Status status = roster_.status(proxy);
      if (!has_posted(proxy)) continue;
      if (status.presence >= Presence::kLeft) absentee = {proxy, status};
    }
    const bool is_listed = std::ranges::count(missing, absentee.member, &Absentee::member) > 0;
    if (!has_posted(place) && !is_listed) missing.push_back(absentee);
  }
  return missing;
}

std::vector<int> Board::latecomers() const {
  std::vector<int> late;
  for (int place = 0; place < size(); ++place) {
    if (latest_round(place) + 1 == latest_round(place_)) late.push_back(members_[place]);
  }
  return late;
}

Failure Board::mismatch() const {
  const auto call_at = [&](int place) {
    const Post& posted = post(place);
    return describe(posted.header, posted.header.tag == 0 ? "" : posted.label.str());
  };
  const auto job_rank_at = [&](int place) { return roster_.members().job_ranks[members_[place]]; };

  std::vector<int> leaving;
  for (int place = 0; place < size(); ++place) {
    if (post(place).header.is_leaving) leaving.push_back(job_rank_at(place));
  }
  if (!leaving.empty() && !post(place_).header.is_leaving) {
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
      if (post(place).header != post(first).header) continue;
      listed[place] = true;
      alike.push_back(job_rank_at(place));
    }
    message += "\n  " + describe_ranks(alike) + ": " + call_at(first);
  }
  message += "\nEvery rank of a group must make the same calls, of the same sizes, in one order.";
  return {message, Failure::Kind::kMismatch};
}

}  // namespace shardwise::shm
