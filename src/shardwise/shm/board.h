#pragma once

// A board is the shared memory through which members keep in step.
//
// A collective is a series of *rounds*. In a round each member posts its header and waits until all
// have posted. Posts come in pairs used in alternation: whoever is past round n + 1 knows that
// everyone has finished reading round n, so one wait a round is enough.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "shardwise/shm/watch.h"

namespace shardwise::shm {

// What a member tells the others besides its header. Unlike headers, notes may differ.
struct Note {
  std::uint64_t longest = 0;  // The bytes in the longest part that it offers.
  std::uint64_t segment = 0;  // The id of the segment in which its buffers lie, if any.
  bool is_staged = true;      // The boxes hold those parts, and not their offsets in the segment.
};

struct Post {
  Header header;
  Note note;
  std::uint64_t balance = 0;
  Text<3 * kCacheLine> label;  // Read only to word an error.
};

// Its members are numbered by their *place* on it.
class Board {
 public:
  // Collective among neighbours. The posts of other hosts' members must be relayed.
  Board(Roster& roster, const Links& links, std::vector<int> members);

  int size() const { return static_cast<int>(members_.size()); }
  int place() const { return place_; }
  int member_at(int place) const { return members_[place]; }

  // Returns when every member has posted the same call. Fails the group if one posts another, dies,
  // leaves or is late.
  void round(const Call& call, const Note& note = {});

  // What a member posted for the round just finished.
  const Note& note(int place) const;

  // Posts for a member of another host. `on_post` gets this member's posts, for its own proxies.
  void relay(int place, const Post& post);
  std::function<void(const Post&)> on_post;

  // The members that have not posted this one's latest round. Any thread may ask.
  std::vector<int> latecomers() const;

 private:
  struct Slot;
  struct Desk;

  Slot& slot(int place) const;
  const Post& post(int place) const;
  std::uint32_t latest_round(int place) const;

  void post_and_wait(const Call& call, const Note& note);
  bool has_posted(int place) const;
  Absentees absentees() const;
  Failure mismatch() const;

  Roster& roster_;
  std::vector<int> members_;
  int place_;
  std::shared_ptr<Segment> segment_;
  Desk* desks_;
  std::uint32_t round_ = 0;
};

}  // namespace shardwise::shm
