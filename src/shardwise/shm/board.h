#pragma once

// The board is the shared memory through which the members of a group keep in step.
//
// A collective is a series of *rounds*. In a round each member fills its *outbox*, posts its
// header, waits until all have posted, and then reads the others' outboxes. Headers and outboxes
// come in pairs used in alternation: whoever is past round n + 1 knows that everyone has finished
// reading round n, so one wait a round is enough.

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/shm/call.h"
#include "shardwise/shm/links.h"
#include "shardwise/shm/segment.h"

namespace shardwise::shm {

class Board {
 public:
  static constexpr std::size_t kOutboxBytes = std::size_t{512} * 1024;

  // Collective.
  Board(Membership members, const Links& links);
  Board(const Board&) = delete;
  Board& operator=(const Board&) = delete;
  ~Board();

  // Where to put this member's data for the coming round.
  std::byte* outbox() const { return outbox_of(members_.rank, round_ + 1); }

  // Posts `header` and returns when every member has posted the same. Raises if one posts another,
  // dies, leaves or is late; after that every round raises at once.
  void round(const Header& header, const CallOptions& options);

  // What `member` put out for the round just finished.
  const std::byte* inbox(int member) const { return outbox_of(member, round_); }

  // Tells the others not to wait for this member. Never waits itself; any thread may call it.
  void leave();

 private:
  struct Post;
  struct Seat;

  static std::size_t bytes_for(int members);
  Seat& seat(int member) const;
  Post& post(int member) const;
  std::byte* outbox_of(int member, std::uint32_t round) const;

  bool has_posted(int member) const;
  bool posts_soon(int member) const;
  void await(int member, const CallOptions& options);
  void check_absentees(std::optional<std::chrono::milliseconds> expired_timeout);
  std::optional<std::string> why_gone(int member) const;
  std::string describe_call(int member) const;
  Failure mismatch() const;
  [[noreturn]] void fail(Failure failure);

  Membership members_;
  File file_;
  Segment segment_;
  pid_t owner_;
  bool has_a_core_each_ = false;
  std::uint32_t round_ = 0;
  std::optional<Failure> failure_;
};

}  // namespace shardwise::shm
